"""SOINN with no clustering before it, in the form that gave the paper's Table 5. It is a head in one file."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.classifiers.ncm import NCM, cosines
from hcsoinn.utils.topology.refinement import NEIGHBOUR_RATE
from hcsoinn.utils.topology.sphere import slerp_weights, unit

THRESHOLD_SCALE = 0.75
AGE_MAX = 50
PRUNE_EVERY = 50  # samples
VOTERS = 3


def grow_nodes(samples: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The nodes [k, width] that one pass over a class's unit samples leaves, from the two nodes `first`."""
    nodes = first.copy()
    ages: list[dict[int, int]] = [{} for _ in nodes]  # each end of an edge counts its own age
    for seen, sample in enumerate(samples, start=1):
        closeness = nodes @ sample
        winner, runner_up = nearest = np.argsort(-closeness, kind="stable")[:2].tolist()
        if any(1 - closeness[node] > _threshold(nodes, node, ages[node]) for node in nearest):
            ages[winner][len(nodes)] = ages[runner_up][len(nodes)] = 0
            nodes, ages = np.vstack([nodes, sample]), [*ages, {winner: 0, runner_up: 0}]
            continue
        ages[winner].setdefault(runner_up, 0)
        ages[runner_up].setdefault(winner, 0)
        for other in list(ages[winner]):
            ages[winner][other] += 1
            if ages[winner][other] > AGE_MAX:
                del ages[winner][other], ages[other][winner]
        for node in (winner, *ages[winner]):
            keep, take = slerp_weights(closeness[node], (1 if node == winner else NEIGHBOUR_RATE) / seen)
            nodes[node] = keep * nodes[node] + take * sample
        if seen % PRUNE_EVERY == 0:
            nodes, ages = _prune(nodes, ages)
    return _prune(nodes, ages)[0]


def _threshold(nodes: np.ndarray, node: int, neighbours: dict[int, int]) -> float:
    """A sample further than this from the node becomes a node itself."""
    distances = 1 - nodes @ nodes[node]
    return THRESHOLD_SCALE * (distances[list(neighbours)].max() if neighbours else np.delete(distances, node).min())


def _prune(nodes: np.ndarray, ages: list[dict[int, int]]) -> tuple[np.ndarray, list[dict[int, int]]]:
    """Delete the nodes with at most one edge. The search for a winner and a runner-up needs two to stay."""
    hubs = [node for node, links in enumerate(ages) if len(links) > 1]
    kept = [*hubs, *(node for node in (0, 1) if node not in hubs)][: max(2, len(hubs))]
    return nodes[kept], [
        {kept.index(other): age for other, age in ages[node].items() if other in kept} for node in kept
    ]


class Head:
    """SOINN's nodes under Eq. 7, so that only the way in which they were built differs from HC-SOINN.

    With `by_vote` it is the paper's Pure SOINN: the three nearest nodes vote, and the class means play no part.
    """

    def __init__(self, alpha: float = 0.5, by_vote: bool = False) -> None:
        self.alpha, self.by_vote = alpha, by_vote
        self.means = NCM()
        self.nodes: list[Tensor] = []  # [k, width] for each class

    @property
    def n_nodes_(self) -> list[int]:
        return [len(own) for own in self.nodes]

    def partial_fit(self, features: Tensor, labels: Tensor) -> None:
        self.means.partial_fit(features, labels)
        for label in labels.unique().tolist():
            own = unit(features[labels == label].double().numpy(force=True))
            first = np.random.default_rng(label).permutation(len(own))[:2]
            self.nodes.append(features.new_tensor(grow_nodes(own, own[first]) if len(own) > 1 else own))

    def class_scores(self, features: Tensor) -> Tensor:
        if self.by_vote:
            return vote(features, self.nodes)
        to_node = nearest_nodes(features, self.nodes, 1)[:, :, 0]
        return torch.lerp(to_node, self.means.class_scores(features), self.alpha)


def nearest_nodes(queries: Tensor, nodes: list[Tensor], count: int) -> Tensor:
    """[n, classes, count]: the highest cosines to each class's nodes, and −∞ where it has too few."""
    padded = (F.pad(cosines(queries, own), (0, count), value=-torch.inf) for own in nodes)
    return torch.stack([each.topk(count).values for each in padded], dim=1)


def vote(queries: Tensor, nodes: list[Tensor]) -> Tensor:
    """[n, classes]. Classes with no vote come after the others, in the order of their nearest nodes."""
    candidates = nearest_nodes(queries, nodes, VOTERS)
    closeness, voters = candidates.flatten(1).topk(VOTERS)
    nearest, weights = candidates[:, :, 0], 1 / ((1 - closeness).clamp(min=0) + 1e-8)
    votes = torch.zeros_like(nearest).scatter_add(1, voters // VOTERS, weights)
    return torch.where(votes > 0, votes, nearest - 1)
