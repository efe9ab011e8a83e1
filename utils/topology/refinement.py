"""Spherical SOINN refinement (section 4.1.2), as the published results ran it and as Algorithm 1 prints it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_blas_funcs

from hcsoinn.utils.topology.clustering import Clusters
from hcsoinn.utils.topology.sphere import slerp_weights, unit

REFINEMENTS = ("published", "printed", "none")
NEIGHBOUR_RATE = 0.01  # η2 / η1 in Eq. 6

Ages = list[dict[int, int]]  # ages[i][j] == ages[j][i] is the age of the edge between nodes i and j


class Graph(NamedTuple):
    """The nodes and edges of one class."""

    nodes: np.ndarray  # [k, width] unit
    raw_nodes: np.ndarray  # [k, width]
    edges: np.ndarray  # [e, 2] the lower node first, sorted


def unrefined(clusters: Clusters) -> Graph:
    """A node for each cluster, and no edge."""
    return Graph(unit(clusters.directions), clusters.centres, np.empty((0, 2), dtype=np.int64))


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
    nodes, raw_nodes = start.nodes.copy(), start.raw_nodes.copy()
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
            nodes, raw_nodes, ages = nodes[hubs], raw_nodes[hubs], _among(ages, hubs)
            _link_to_nearest(ages, nodes, only_isolated=True)

    linked = [node for node, links in enumerate(ages) if links] or list(range(len(ages)))
    edges = sorted((i, j) for i, links in enumerate(_among(ages, linked)) for j in links if i < j)
    return Graph(unit(nodes[linked]), raw_nodes[linked], np.array(edges, dtype=np.int64).reshape(-1, 2))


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
    block = 1024  # nodes at a time, as there may be one for every sample
    for start in range(0, len(nodes), block):
        cosines = nodes[start : start + block] @ nodes.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        for node, nearest in enumerate(cosines.argmax(axis=1).tolist(), start):
            if not (only_isolated and ages[node]):
                ages[node][nearest] = ages[nearest][node] = 0


def _among(ages: Ages, kept: list[int]) -> Ages:
    """The edges between the nodes that are kept, renumbered."""
    number = {node: position for position, node in enumerate(kept)}
    return [{number[other]: age for other, age in ages[node].items() if other in number} for node in kept]
