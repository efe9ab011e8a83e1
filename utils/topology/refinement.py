"""Spherical SOINN refinement (section 4.1.2), as the published results ran it and as Algorithm 1 prints it.

The published pruning counts edges and not samples, so it can delete a whole mode. `guard` puts such a mode back.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_blas_funcs

from hcsoinn.utils.topology.clustering import Clusters
from hcsoinn.utils.topology.sphere import slerp_weights, unit

REFINEMENTS = ("guarded", "published", "printed", "none")
NEIGHBOUR_RATE = 0.01  # η2 / η1 in Eq. 6
GUARDED_PARTS = 20  # a mode that holds one part in this many of its class keeps a node
ROUNDING = 1e-6  # cosines that differ by less are equal
BLOCK = 1024  # rows of cosines held at a time, as there may be a node for every sample

Ages = list[dict[int, int]]  # ages[i][j] == ages[j][i] is the age of the edge between nodes i and j


class Graph(NamedTuple):
    """The nodes and edges of one class."""

    nodes: np.ndarray  # [k, width] unit
    raw_nodes: np.ndarray  # [k, width]
    edges: np.ndarray  # [e, 2] the lower node first, sorted
    sources: np.ndarray  # [k] the cluster that each node started from


def unrefined(clusters: Clusters) -> Graph:
    """A node for each cluster, and no edge."""
    no_edges = np.empty((0, 2), dtype=np.int64)
    return Graph(unit(clusters.directions), clusters.centres, no_edges, np.arange(len(clusters.sizes)))


def refine(clusters: Clusters, samples: Clusters | None, passes: int, age_max: int, prune_degree: int) -> Graph:
    """Adapt a node for each cluster to a stream of signals, and prune the graph that they leave.

    With `samples`, this is Algorithm 1 as printed: they are the signals, the graph starts with no edge, an edge that
    is found again is young again, and a node moves before its old edges are cut. Without, it is the published
    procedure: the signals are the clusters themselves, and each node starts linked to its nearest.
    """
    start = unrefined(clusters)
    if len(start.nodes) < 2:
        return start
    printed = samples is not None
    signals = start if samples is None else unrefined(samples)
    nodes, raw_nodes, sources = start.nodes.copy(), start.raw_nodes.copy(), start.sources
    ages: Ages = [{} for _ in nodes]
    if not printed:
        _link_to_nearest(ages, nodes, only_isolated=False)
    # BLAS updates a row in place, at a third of the cost of NumPy's operators on vectors this short.
    scale, add = get_blas_funcs(("scal", "axpy"), [nodes])
    width = nodes.shape[1]

    for steps in _schedule(len(signals.nodes), passes):
        rows, raw_rows = list(nodes), list(raw_nodes)
        for index, rate in steps:
            signal, raw_signal = signals.nodes[index], signals.raw_nodes[index]
            cosines = nodes.dot(signal)
            winner, runner_up = _two_highest(cosines)  # Eq. 5
            if printed or runner_up not in ages[winner]:
                ages[winner][runner_up] = ages[runner_up][winner] = 0
            expired = _grow_older(ages, winner, age_max)
            for node in (winner, *ages[winner], *(expired if printed else ())):  # Eq. 6
                step = rate if node == winner else rate * NEIGHBOUR_RATE
                keep, take = slerp_weights(cosines.item(node), step)
                add(signal, scale(keep, rows[node]), width, take)
                add(raw_signal, scale(1 - step, raw_rows[node]), width, step)

        hubs = [node for node, links in enumerate(ages) if len(links) > prune_degree]
        if 2 <= len(hubs) < len(ages):
            nodes, raw_nodes, sources, ages = nodes[hubs], raw_nodes[hubs], sources[hubs], _among(ages, hubs)
            _link_to_nearest(ages, nodes, only_isolated=True)

    linked = [node for node, links in enumerate(ages) if links] or list(range(len(ages)))
    edges = sorted((i, j) for i, links in enumerate(_among(ages, linked)) for j in links if i < j)
    return Graph(
        unit(nodes[linked]), raw_nodes[linked], np.array(edges, dtype=np.int64).reshape(-1, 2), sources[linked]
    )


def guard(graph: Graph, clusters: Clusters) -> Graph:
    """Put back each deleted cluster that would be the nearest node for a twentieth of the class's samples.

    Only the samples of deleted clusters count, each at its cluster's centre. So near-copies that are split over several
    clusters count together, and get one node. The cluster that would serve the most samples returns first, and is
    linked to its nearest node. The nodes of `graph` stay as they are.
    """
    deleted = np.delete(np.arange(len(clusters.sizes)), graph.sources)
    if not len(deleted):
        return graph
    directions, sizes = unit(clusters.directions[deleted]), clusters.sizes[deleted]
    blocks = [directions[start : start + BLOCK] for start in range(0, len(deleted), BLOCK)]
    to_nearest = np.concatenate([(block @ graph.nodes.T).max(axis=1) for block in blocks])
    restored: list[np.intp] = []
    for _ in deleted:
        served = np.concatenate([(block @ directions.T > to_nearest + ROUNDING) @ sizes for block in blocks])
        served[restored] = 0  # Products of different shapes round differently, so one could seem to serve again.
        best = np.lexsort((-sizes, -served))[0]  # a tie goes to the larger cluster
        if served[best] * GUARDED_PARTS < clusters.sizes.sum():
            break
        restored.append(best)
        to_nearest = np.maximum(to_nearest, directions @ directions[best])
        to_nearest[best] = np.inf
    return _with_clusters(graph, clusters, deleted[restored]) if restored else graph


def _with_clusters(graph: Graph, clusters: Clusters, added: np.ndarray) -> Graph:
    """The graph with a further node for each of these clusters, which is linked to its nearest earlier node."""
    nodes = np.concatenate([graph.nodes, unit(clusters.directions[added])])
    links = [((nodes[:node] @ nodes[node]).argmax(), node) for node in range(len(graph.nodes), len(nodes))]
    edges = np.array(sorted([*map(tuple, graph.edges.tolist()), *links]), dtype=np.int64)
    return Graph(nodes, np.concatenate([graph.raw_nodes, clusters.centres[added]]), edges, np.r_[graph.sources, added])


def _schedule(n_signals: int, passes: int) -> Iterator[Iterator[tuple[int, float]]]:
    """For each pass, its signals in order, each with the winner's rate η1."""
    for done, order in enumerate(_orders(n_signals, passes)):
        yield zip(order.tolist(), (1 / (np.arange(n_signals) + done * n_signals + 2)).tolist(), strict=True)


@lru_cache(maxsize=64)
def _orders(n_signals: int, passes: int) -> list[np.ndarray]:
    """Every class draws from a fresh generator, so its nodes do not depend on the classes before it."""
    generator = np.random.RandomState(0)
    return [generator.permutation(n_signals) for _ in range(passes)]


def _two_highest(values: np.ndarray) -> tuple[int, int]:
    first = int(values.argmax())
    highest, values[first] = values[first], -np.inf
    second = int(values.argmax())
    values[first] = highest
    return first, second


def _grow_older(ages: Ages, node: int, age_max: int) -> list[int]:
    """Age the node's edges, cut those older than `age_max`, and give the neighbours that it lost."""
    expired = []
    for other, age in ages[node].items():
        ages[node][other] = ages[other][node] = age + 1
        if age >= age_max:
            expired.append(other)
    for other in expired:
        del ages[node][other], ages[other][node]
    return expired


def _link_to_nearest(ages: Ages, nodes: np.ndarray, only_isolated: bool) -> None:
    """Link nodes, in order, to their nearest other node."""
    for start in range(0, len(nodes), BLOCK):
        cosines = nodes[start : start + BLOCK] @ nodes.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        for node, nearest in enumerate(cosines.argmax(axis=1).tolist(), start):
            if not (only_isolated and ages[node]):
                ages[node][nearest] = ages[nearest][node] = 0


def _among(ages: Ages, kept: list[int]) -> Ages:
    """The edges between the nodes that are kept, renumbered."""
    number = {node: position for position, node in enumerate(kept)}
    return [{number[other]: age for other, age in ages[node].items() if other in number} for node in kept]
