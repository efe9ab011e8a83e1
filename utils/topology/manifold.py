"""What is known of one class, how samples add to it, and how it moves."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from hcsoinn.utils.storage.state import State, as_array, split
from hcsoinn.utils.topology.clustering import Clusters, cluster, join, singletons
from hcsoinn.utils.topology.refinement import guard, refine, unrefined
from hcsoinn.utils.topology.sphere import lengths, unit

# The arrays of a class in a state, under the name of the count that gives their rows.
ROWS = {"n_nodes": ("nodes", "raw_nodes"), "n_edges": ("edges",), "n_clusters": ("centres", "sizes", "cohesion")}


@dataclass(frozen=True, eq=False)
class Manifold:
    """One class, in plain arrays. It is replaced and never changed, so a call that fails leaves no trace."""

    mean: np.ndarray  # [width] of the raw features, float64
    nodes: np.ndarray  # [k, width] unit, float32 like the rest
    raw_nodes: np.ndarray  # [k, width]
    edges: np.ndarray  # [e, 2]
    # The clusters before refinement, which later samples are merged into.
    centres: np.ndarray  # [m, width] raw
    sizes: np.ndarray  # [m]
    cohesion: np.ndarray  # [m] length of the mean unit feature: 1 for a single sample, less for a loose cluster

    @property
    def n_samples(self) -> int:
        return int(self.sizes.sum())

    @property
    def clusters(self) -> Clusters:
        """Directions are taken from the centres, which halves the storage and lets them follow any move."""
        return Clusters(unit(self.centres) * self.cohesion[:, None], self.centres, self.sizes)


def grow(
    known: Manifold | None,
    features: np.ndarray,
    *,
    k_init: int | None,
    linkage: str,
    refinement: str,
    passes: int,
    age_max: int,
    prune_degree: int,
) -> Manifold:
    """Algorithm 1 for one class, from raw features [n, width] and whatever is known of it already."""
    total, count, earlier = features.sum(axis=0, dtype=np.float64), len(features), None
    if known is not None:
        total, count, earlier = total + known.n_samples * known.mean, count + known.n_samples, known.clusters

    clusters = cluster(features, earlier, k_init, linkage)
    if refinement == "guarded":
        graph = guard(refine(clusters, None, passes, age_max, prune_degree), clusters)
    elif refinement == "published":
        graph = refine(clusters, None, passes, age_max, prune_degree)
    elif refinement == "printed":  # earlier samples are gone, and their clusters stand in for them
        graph = refine(clusters, join(earlier, singletons(features)), passes, age_max, prune_degree=0)
    else:
        graph = unrefined(clusters)

    return Manifold(
        mean=total / count,
        nodes=np.asarray(graph.nodes, dtype=np.float32),
        raw_nodes=graph.raw_nodes.astype(np.float32),  # copies, as a small class's are the caller's own rows
        edges=graph.edges,
        centres=clusters.centres.astype(np.float32),
        sizes=clusters.sizes,
        cohesion=np.asarray(lengths(clusters.directions), dtype=np.float32),
    )


def shift(manifold: Manifold, shifts: np.ndarray) -> Manifold:
    """Move each raw node by its shift [k, width] (Eq. 10), the mean by their mean, and clusters with their nodes."""
    raw_nodes = manifold.raw_nodes + shifts
    # As built, a node is near the direction of its raw node but not on it. One that does not move keeps its place.
    nodes = np.where(shifts.any(axis=1, keepdims=True), unit(raw_nodes), manifold.nodes)
    nearest = (manifold.centres @ manifold.nodes.T).argmax(axis=1)
    mean = manifold.mean + shifts.mean(axis=0, dtype=np.float64)
    return replace(manifold, mean=mean, nodes=nodes, raw_nodes=raw_nodes, centres=manifold.centres + shifts[nearest])


def pack(manifolds: list[Manifold], without: Collection[str] = ()) -> State:
    """All classes in a fixed number of arrays."""
    state = {"means": np.stack([each.mean for each in manifolds])}
    for count, names in ROWS.items():
        state[count] = np.array([len(getattr(each, names[0])) for each in manifolds])
        kept = [name for name in names if name not in without]
        state |= {name: np.concatenate([getattr(each, name) for each in manifolds]) for name in kept}
    return state


def unpack(state: State, **parts: list[np.ndarray]) -> list[Manifold]:
    """The classes of a state. `parts` gives each class's arrays that were packed without."""
    counts = {name: state[count] for count, names in ROWS.items() for name in names if name not in parts}
    parts |= {name: split(state[name], rows) for name, rows in counts.items()}
    means = as_array(state["means"]).copy()
    return [Manifold(mean, **{name: rows[i] for name, rows in parts.items()}) for i, mean in enumerate(means)]
