"""Hierarchical initialisation (section 4.1.1): agglomerative clustering on cosine distance."""

from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.sparse import csc_array
from scipy.spatial.distance import squareform

from hcsoinn.utils.topology.sphere import unit

LINKAGES = ("average", "complete", "single", "weighted")  # SciPy's other methods assume Euclidean distances
BUFFER = 5000  # samples linked at a time: linkage takes quadratic memory
LARGE = 1200  # past this many, whole rows of float32 are linked faster than SciPy's packed triangle of float64


class Clusters(NamedTuple):
    """Groups of samples, by their means. A sample is a cluster of one."""

    directions: np.ndarray  # [m, width] mean of the unit features; Eq. 4 is 1 minus the dot product of two of these
    centres: np.ndarray  # [m, width] mean of the raw features
    sizes: np.ndarray  # [m]


def singletons(features: np.ndarray) -> Clusters:
    """Each row as a cluster of its own."""
    return Clusters(unit(features), features, np.ones(len(features), dtype=np.int64))


def join(first: Clusters | None, second: Clusters) -> Clusters:
    """The clusters of both, in that order."""
    return second if first is None else Clusters(*map(np.concatenate, zip(first, second, strict=True)))


def cluster(features: np.ndarray, known: Clusters | None, k: int | None, linkage: str) -> Clusters:
    """Merge raw features [n, width] and the clusters already known into at most k clusters, a buffer at a time."""
    for start in range(0, len(features), BUFFER):
        known = join(known, singletons(features[start : start + BUFFER]))
        if k is not None and len(known.sizes) > k:
            known = _merge(known, _cut(_link(known, linkage), k))
    assert known is not None
    return known


def _link(clusters: Clusters, linkage: str) -> np.ndarray:
    """The dendrogram, as SciPy writes it: merge i of n clusters is (one side, the other, distance) and makes n + i."""
    distances = clusters.directions @ clusters.directions.T  # NumPy computes one triangle, so it is exactly symmetric
    np.subtract(1, distances, out=distances)
    if linkage == "average" and (clusters.sizes.max() > 1 or len(distances) > LARGE):
        return _link_by_size(distances, clusters.sizes)
    return hierarchy.linkage(squareform(distances, checks=False), linkage)[:, :3]


def _link_by_size(distances: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Average linkage by the nearest-neighbour chain. Unlike SciPy's it takes sizes. It overwrites `distances`."""
    n, weights = len(sizes), sizes.tolist()
    np.fill_diagonal(distances, np.inf)
    names = list(range(n))  # what the dendrogram calls the cluster in each row
    gone = np.zeros(n, distances.dtype)  # infinite for a row that has been merged into another
    merges: list[tuple[int, int, float]] = []
    chain = [0]
    while len(merges) < n - 1:
        a = chain[-1]
        b = int((distances[a] + gone).argmin())
        if len(chain) == 1 or distances[a, b] < distances[a, chain[-2]]:
            chain.append(b)
            continue
        a, b = sorted(chain[-2:])  # each other's nearest; the lower row lives on, so row 0 always does
        chain = chain[:-2] or [0]
        merges.append((names[a], names[b], distances[a, b]))
        mean = (weights[a] * distances[a] + weights[b] * distances[b]) / (weights[a] + weights[b])
        # Rounding must not take a mean below both its terms: the chain and the cut rely on that.
        floor = np.minimum(distances[a], distances[b])
        distances[a] = distances[:, a] = np.maximum(mean, floor)
        names[a], weights[a], gone[b] = n + len(merges) - 1, weights[a] + weights[b], np.inf
    return np.array(merges)


def _cut(merges: np.ndarray, k: int) -> np.ndarray:
    """Each leaf's group, at the lowest cut that leaves at most k. SciPy's `maxclust`, less its slow input checks."""
    n, heights = len(merges) + 1, merges[:, 2]
    made = np.flatnonzero(heights <= np.sort(heights)[n - k - 1])
    parents = np.arange(2 * n - 1)
    parents[merges[made, :2].astype(np.intp)] = n + made[:, None]
    for _ in range(n.bit_length()):  # each round doubles the distance climbed
        parents = parents[parents]
    return parents[:n]


def _merge(clusters: Clusters, groups: np.ndarray) -> Clusters:
    """One cluster for each group, in order of first member, with means weighted by size."""
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    groups = first.argsort().argsort()[groups]
    sizes = np.bincount(groups, clusters.sizes).astype(np.int64)
    shares = (clusters.sizes / sizes[groups]).astype(clusters.centres.dtype)
    average = csc_array((shares, groups, np.arange(len(groups) + 1)))  # [groups, clusters]
    return Clusters(average @ clusters.directions, average @ clusters.centres, sizes)
