"""Folds for cross-validation that keep near-copies together, as a copy left behind would give the answer away."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, leaves_list, linkage

from hcsoinn.utils.topology.metric import added_scatter, whitening

FOLDS = 5
# Two unrelated images of a class lie about equally far apart after whitening, since so many dimensions add up. Images
# are near-copies if their squared distance is below this share of the class's mean one.
NEAR = 2 / 3
BLOCK = 4096  # the most images of a class that are compared with each other


class Folds(NamedTuple):
    """Two ways to give each row a fold. A class that cannot be split, such as one of a single image, has -1."""

    mixed: np.ndarray  # every fold has images of every kind, as if they were drawn by lot
    apart: np.ndarray  # a fold has images that are alike, as if the others were taken on other occasions


def assign_folds(features: np.ndarray, classes: list[np.ndarray]) -> Folds:
    """For `features` [n, width], given each class's rows. Every class is spread evenly over the folds."""
    means, counts = np.stack([features[rows].mean(axis=0) for rows in classes]), np.array([*map(len, classes)])
    matrix = whitening(added_scatter(features, classes, [None] * len(classes)), means, counts).float()
    folds = Folds(np.full(len(features), -1), np.full(len(features), -1))
    for turn, (rows, mean) in enumerate(zip(classes, means, strict=True)):
        blocks = np.array_split(rows, -(-len(rows) // BLOCK))
        groups = [
            block[group] for block in blocks for group in near_copies(torch.from_numpy(features[block] - mean) @ matrix)
        ]
        if len(groups) == 1:
            continue
        # Adding the turn keeps the folds of one size where classes are small.
        sizes = np.zeros(FOLDS)
        for group in sorted(groups, key=len, reverse=True):
            fold = sizes.argmin()
            sizes[fold] += len(group)
            folds.mixed[group] = (fold + turn) % FOLDS
        for group, end in zip(groups, np.cumsum([*map(len, groups)]), strict=True):
            folds.apart[group] = (int(FOLDS * (end - len(group) / 2) / len(rows)) + turn) % FOLDS
    return folds


def near_copies(points: torch.Tensor) -> list[np.ndarray]:
    """The rows of one class's whitened points [n, width], in groups. Groups that are alike follow each other."""
    distances = torch.pdist(points).double().numpy()
    if not distances.any():
        return [np.arange(len(points))]
    squares = distances**2
    groups = fcluster(linkage(squares, "average"), NEAR * squares.mean(), "distance")  # which forms no long chains
    order = leaves_list(linkage(distances, "ward"))
    return [np.flatnonzero(groups == group) for group in dict.fromkeys(groups[order].tolist())]
