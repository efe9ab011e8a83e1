"""Hierarchical initialisation (section 4.1.1): agglomerative clustering on cosine distance."""

from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.linalg import get_blas_funcs
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

from hcsoinn.utils.topology.sphere import unit

LINKAGES = ("average", "complete", "single", "weighted")  # SciPy's other methods assume Euclidean distances
BUFFER = 5000  # samples linked at a time: linkage takes quadratic memory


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
            known = _merge(known, _cut(known, k, linkage))
    assert known is not None
    return known


def _cut(clusters: Clusters, k: int, linkage: str) -> np.ndarray:
    """Link the clusters, cut the dendrogram into at most k groups, and give each cluster's group."""
    syrk = get_blas_funcs("syrk", [clusters.directions])  # the Gram product, of which only one triangle is computed
    cosines = squareform(syrk(1.0, clusters.directions.T, trans=True, lower=True).T, checks=False)
    distances = np.subtract(1, np.minimum(cosines, 1, out=cosines), dtype=np.float64)
    if linkage == "average" and clusters.sizes.max() > 1:
        return _cut_by_size(squareform(distances), clusters.sizes, k)
    return hierarchy.fcluster(hierarchy.linkage(distances, linkage), k, "maxclust")


def _cut_by_size(distances: np.ndarray, sizes: np.ndarray, k: int) -> np.ndarray:
    """Average linkage from clusters of unequal size, which SciPy lacks, by the nearest-neighbour chain."""
    n, sizes = len(sizes), sizes.copy()
    np.fill_diagonal(distances, np.inf)
    merged = np.zeros(n)  # infinite for a cluster that has gone into another
    pairs, heights, chain = [], [], [0]
    while len(pairs) < n - 1:
        a = chain[-1]
        b = int((distances[a] + merged).argmin())
        if len(chain) == 1 or distances[a, b] < distances[a, chain[-2]]:
            chain.append(b)
            continue
        a, b = sorted(chain[-2:])  # each other's nearest; the lower one lives on, so cluster 0 always does
        chain = chain[:-2] or [0]
        pairs.append((a, b))
        heights.append(distances[a, b])
        distances[a] = distances[:, a] = (sizes[a] * distances[a] + sizes[b] * distances[b]) / (sizes[a] + sizes[b])
        sizes[a] += sizes[b]
        merged[b] = np.inf
    below = np.array(pairs)[heights <= np.sort(heights)[n - k - 1]]
    return connected_components(coo_array((np.ones(len(below)), below.T), shape=(n, n)), directed=False)[1]


def _merge(clusters: Clusters, groups: np.ndarray) -> Clusters:
    """One cluster for each group, in order of first member, with means weighted by size."""
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    groups = first.argsort().argsort()[groups]
    sizes = np.bincount(groups, clusters.sizes).astype(np.int64)
    shares = (clusters.sizes / sizes[groups]).astype(clusters.centres.dtype)
    average = csr_array((shares, groups, np.arange(len(groups) + 1))).T  # [groups, clusters]
    return Clusters(average @ clusters.directions, average @ clusters.centres, sizes)
