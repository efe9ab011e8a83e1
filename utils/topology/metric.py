"""The metric of HC-SOINN-W: the scatter of all samples about their class means, and the map that whitens it."""

from typing import NamedTuple

import numpy as np
import torch

from hcsoinn.utils.topology.manifold import Manifold

WIDEST = 8192  # features: the scatter is [width, width]
BLOCK = 4096  # samples held in float64 at a time
SHRINKAGE = 0.1  # γ, in units of the mean variance


class Whitening(NamedTuple):
    """x → (x − centre) @ matrix"""

    centre: torch.Tensor  # [width]
    matrix: torch.Tensor  # [width, width]


def added_scatter(features: np.ndarray, rows: list[np.ndarray], known: list[Manifold | None]) -> np.ndarray:
    """What samples add to the pooled scatter, given the rows of each class and what was known of it (Chan's update)."""
    means = np.stack([features[own].mean(axis=0, dtype=np.float64) for own in rows])
    order, owners = np.concatenate(rows), np.repeat(np.arange(len(rows)), [len(own) for own in rows])
    scatter = np.zeros((features.shape[1],) * 2)
    for start in range(0, len(order), BLOCK):
        deviations = features[order[start : start + BLOCK]] - means[owners[start : start + BLOCK]]
        scatter += deviations.T @ deviations
    gaps = np.array(
        [
            (mean - old.mean) * np.sqrt(old.n_samples * len(own) / (old.n_samples + len(own)))
            for mean, own, old in zip(means, rows, known, strict=True)
            if old is not None
        ]
    )
    return scatter + gaps.T @ gaps


def whitening(scatter: np.ndarray, means: np.ndarray) -> Whitening:
    """Centre on the mean of the class means, and whiten the shrunk scatter. A scatter of zero gives the identity."""
    identity = torch.eye(len(scatter), dtype=torch.float64)
    covariance = torch.tensor(scatter / (scatter.diagonal().mean() or 1)) + SHRINKAGE * identity
    matrix = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False).T
    return Whitening(torch.from_numpy(means.mean(axis=0)), matrix)
