"""Folds for cross-validation that keep near-copies together, as a copy left behind would give the answer away."""

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage

from hcsoinn.utils.topology.metric import added_scatter, whitening

FOLDS = 5
# Two unrelated images of a class lie about equally far apart after whitening, since so many dimensions add up. Images
# are near-copies if their squared distance is below this share of the class's mean one.
NEAR = 2 / 3
BLOCK = 4096  # the most images of a class that are compared with each other


def assign_folds(features: np.ndarray, classes: list[np.ndarray]) -> np.ndarray:
    """The fold of each row of `features` [n, width], given each class's rows.

    Every class is spread evenly over the folds. One that cannot be split, such as a class of one image, gets -1.
    """
    means, counts = np.stack([features[rows].mean(axis=0) for rows in classes]), np.array([*map(len, classes)])
    matrix = whitening(added_scatter(features, classes, [None] * len(classes)), means, counts).float()
    folds = np.full(len(features), -1)
    for turn, (rows, mean) in enumerate(zip(classes, means, strict=True)):
        blocks = np.array_split(rows, -(-len(rows) // BLOCK))
        groups = [
            block[group] for block in blocks for group in near_copies(torch.from_numpy(features[block] - mean) @ matrix)
        ]
        if len(groups) == 1:
            continue
        sizes = np.zeros(FOLDS)
        for group in sorted(groups, key=len, reverse=True):
            fold = sizes.argmin()
            sizes[fold] += len(group)
            folds[group] = (fold + turn) % FOLDS  # small classes take turns, so that the folds are of one size
    return folds


def near_copies(points: torch.Tensor) -> list[np.ndarray]:
    """The rows of one class's whitened points [n, width], in groups. Average linkage forms no long chains."""
    distances = torch.pdist(points).square().double().numpy()
    if not distances.any():
        return [np.arange(len(points))]
    groups = fcluster(linkage(distances, "average"), NEAR * distances.mean(), "distance")
    return [np.flatnonzero(groups == group) for group in dict.fromkeys(groups.tolist())]
