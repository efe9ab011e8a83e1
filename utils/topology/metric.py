"""The metric of HC-SOINN-W: the scatter of all samples about their class means, and the map that whitens it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from hcsoinn.utils.topology.manifold import Manifold

WIDEST = 8192  # features, since the scatter is [width, width]
BLOCK = 4096  # samples held in float64 at a time
LEAST_SHRINKAGE = 0.1
NOISE = 1e-6  # a spread below this, relative to the features, is rounding


def added_scatter(features: np.ndarray, rows: list[np.ndarray], known: list[Manifold | None]) -> np.ndarray:
    """What samples add to the pooled scatter, given the rows of each class and what was known of it (Chan's update)."""
    means = np.stack([features[own].mean(axis=0, dtype=np.float64) for own in rows])
    gaps = [
        (mean - old.mean) * np.sqrt(old.n_samples * len(own) / (old.n_samples + len(own)))
        for mean, own, old in zip(means, rows, known, strict=True)
        if old is not None
    ]
    scatter = gram(np.reshape(gaps, (-1, features.shape[1])))
    order, owners = np.concatenate(rows), np.repeat(np.arange(len(rows)), [len(own) for own in rows])
    for start in range(0, len(order), BLOCK):
        scatter += gram(features[order[start : start + BLOCK]] - means[owners[start : start + BLOCK]])
    return scatter


def share_of_scatter(
    manifolds: Mapping[Any, Manifold], features: np.ndarray, rows: Mapping[Any, np.ndarray]
) -> np.ndarray:
    """What these classes added to the scatter, given each label's rows. Any samples but their own are refused."""
    for label, manifold in manifolds.items():
        own = features[rows.get(label, [])]
        if len(own) != manifold.n_samples:
            raise ValueError(f"The class {label!r} learned {manifold.n_samples} samples, but X holds {len(own)}.")
        if np.abs(own.mean(axis=0, dtype=np.float64) - manifold.mean).max() > 1e-6 * np.abs(own).max():
            raise ValueError(f"The class {label!r} learned other samples than these, or has moved since.")
    return added_scatter(features, [rows[label] for label in manifolds], [None] * len(manifolds))


def scatter_without(
    scatter: np.ndarray, share: np.ndarray | None, gone: Collection[Manifold], kept: Collection[Manifold]
) -> np.ndarray:
    """The scatter of the kept classes, given the `share` of those that are gone. If that is unknown, Σ is kept."""
    freedom = degrees_of_freedom(kept)
    if not freedom:
        return np.zeros_like(scatter)
    if share is None:
        return scatter * (freedom / (freedom + degrees_of_freedom(gone)))
    rest = scatter - share
    if rest.trace() <= 1e-12 * scatter.trace():  # only the rounding of the subtraction is left
        return np.zeros_like(scatter)
    return rest


def gram(rows: np.ndarray) -> np.ndarray:
    """The product rowsᵀ rows. It is exactly symmetric, as NumPy computes one triangle."""
    return rows.T @ rows


def means_and_counts(manifolds: Collection[Manifold]) -> tuple[np.ndarray, np.ndarray]:
    """Each class's mean [classes, width] and number of samples [classes]."""
    return np.stack([each.mean for each in manifolds]), np.array([each.n_samples for each in manifolds])


def degrees_of_freedom(manifolds: Collection[Manifold]) -> int:
    """The degrees of freedom of the scatter: the samples, less one for each class."""
    return sum(each.n_samples - 1 for each in manifolds)


def whitening(scatter: np.ndarray, means: np.ndarray, counts: np.ndarray) -> torch.Tensor:
    """The matrix [width, width] of W1 in docs/whitening.md, for classes with these means and numbers of samples.

    The fewer samples a dimension, the more the covariance shrinks toward a sphere. A scatter of zero is a sphere.
    """
    freedom, identity = max(1, int((counts - 1).sum())), torch.eye(len(scatter), dtype=torch.float64)
    covariance = scatter / freedom
    shrinkage = LEAST_SHRINKAGE + len(scatter) / freedom  # γ
    rounding = NOISE**2 * (np.einsum("ij,ij->", means, means) / means.size or 1)
    sphere = float(max(shrinkage * covariance.diagonal().mean(), rounding))
    factor = torch.linalg.cholesky(torch.from_numpy(covariance) + sphere * identity)
    return torch.linalg.solve_triangular(factor, identity, upper=False).T


def sample_variance(scatter: np.ndarray, matrix: torch.Tensor, counts: np.ndarray) -> float:
    """v of W2: the expected squared distance of a new sample from its class's true mean, after whitening.

    The metric was fitted to the learned samples, so they lie nearer. Generalised cross-validation corrects for that.
    """
    freedom = max(1, int((counts - 1).sum()))
    learned = float(((torch.from_numpy(scatter) @ matrix) * matrix).sum()) / freedom
    return learned / (1 - learned / freedom)
