"""Transport: an affine model of how features moved, fitted to samples that were embedded before and after."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hcsoinn.utils.topology.manifold import Manifold
from hcsoinn.utils.topology.metric import NOISE, degrees_of_freedom, gram, means_and_counts, whitening
from hcsoinn.utils.topology.sphere import unit

RIDGES = 10.0 ** np.arange(-10, 3.5, 0.5)  # ρ, in units of the mean variance
FOLDS = 5


class Drift(NamedTuple):
    """A feature x moves by shift + (x − centre) @ slope."""

    centre: np.ndarray  # [width]
    shift: np.ndarray  # [width]
    slope: np.ndarray  # [width, width]

    def at(self, points: np.ndarray) -> np.ndarray:
        return self.shift + (points - self.centre) @ self.slope


class Regression:
    """Ridge regression of moves on positions, both [n, width], shrunk toward a plain shift. It serves every ρ.

    The penalty is on the slope over whitened positions, x @ matrix.
    """

    def __init__(self, before: np.ndarray, moves: np.ndarray, matrix: np.ndarray) -> None:
        self.centre, self.shift = before.mean(axis=0), moves.mean(axis=0)
        positions = (before - self.centre) @ matrix
        variances, axes = np.linalg.eigh(gram(positions))
        rounding = NOISE**2 * len(before) * np.square(self.centre @ matrix).mean() + 1e-13 * variances[-1]
        is_signal = variances > rounding  # the other axes show no slope
        self.mean_variance, self.variances = variances.mean(), variances[is_signal]
        self.axes = matrix @ axes[:, is_signal]  # [width, rank]
        self.cross_products = axes[:, is_signal].T @ (positions.T @ (moves - self.shift))  # [rank, width]

    def drift(self, ridge: float) -> Drift:
        slope = (self.axes / (self.variances + ridge * self.mean_variance)) @ self.cross_products
        return Drift(self.centre, self.shift, slope)

    def errors(self, before: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """The squared error on other samples for each of RIDGES, less a constant."""
        positions = (before - self.centre) @ self.axes
        inverses = 1 / (self.variances + RIDGES[:, None] * self.mean_variance)
        linear = (positions * ((moves - self.shift) @ self.cross_products.T)).sum(axis=0)
        quadratic = gram(positions) * gram(self.cross_products.T)
        return ((inverses @ quadratic - 2 * linear) * inverses).sum(axis=1)


def follow(
    manifolds: Mapping[Any, Manifold],
    scatter: np.ndarray | None,
    before: np.ndarray,
    moves: np.ndarray,
    rows: Mapping[Any, np.ndarray],
    ridge: float | None,
) -> tuple[dict[Any, Manifold], np.ndarray | None]:
    """The classes and their scatter, after a drift that samples [n, width] show. `rows` gives each label's samples."""
    if scatter is None:
        matrix = np.eye(before.shape[1])
    else:
        matrix = whitening(scatter, *means_and_counts(manifolds.values())).numpy()
    ridge, residual_cov = cross_validate(before, moves, matrix, list(rows.values())) if ridge is None else (ridge, 0)
    drift = Regression(before, moves, matrix).drift(ridge)
    shifts = own_shifts(moves - drift.at(before), rows, [label for label in rows if label in manifolds])
    moved = {label: carry(old, drift, shifts.get(label, 0)) for label, old in manifolds.items()}
    if scatter is None:
        return moved, None
    # What the map cannot predict is new spread, so the metric trusts those directions less.
    return moved, carry_scatter(scatter, drift) + degrees_of_freedom(manifolds.values()) * residual_cov


def cross_validate(
    before: np.ndarray, moves: np.ndarray, matrix: np.ndarray, classes: list[np.ndarray]
) -> tuple[float, np.ndarray]:
    """A ρ, and the covariance [width, width] of the map's errors on samples that it has not seen.

    Whole classes are left out, given by their rows. Without two of them, runs of neighbouring rows are.
    """
    groups = classes if len(classes) > 1 else np.array_split(np.arange(len(before)), min(FOLDS, len(before)))
    if len(groups) == 1:
        return 1, np.zeros_like(matrix)
    folds = [np.concatenate(groups[first::FOLDS]) for first in range(min(FOLDS, len(groups)))]
    trials = [(Regression(np.delete(before, held, 0), np.delete(moves, held, 0), matrix), held) for held in folds]
    errors = np.sum([fit.errors(before[held], moves[held]) for fit, held in trials], axis=0)
    ridge = RIDGES[errors == errors.min()][-1]
    residuals = np.concatenate([moves[held] - fit.drift(ridge).at(before[held]) for fit, held in trials])
    return ridge, gram(residuals) / len(residuals)


def own_shifts(residuals: np.ndarray, rows: Mapping[Any, np.ndarray], anchored: list[Any]) -> dict[Any, np.ndarray]:
    """How far each anchored class moved beyond the map: its mean residual, shrunk by the share of it that is noise."""
    if not anchored:
        return {}
    means = {label: residuals[own].mean(axis=0) for label, own in rows.items()}
    within = sum(np.square(residuals[own] - means[label]).sum() for label, own in rows.items())
    noise = {label: within / max(1, len(residuals) - len(rows)) / len(rows[label]) for label in anchored}
    signal = np.mean([np.square(means[label]).sum() - noise[label] for label in anchored])
    return {label: means[label] * signal / (signal + noise[label]) for label in anchored} if signal > 0 else {}


def carry(manifold: Manifold, drift: Drift, own_shift: np.ndarray | float) -> Manifold:
    """Move a class's mean, nodes and clusters."""
    points = np.concatenate([manifold.mean[None], manifold.raw_nodes, manifold.centres])
    mean, raw_nodes, centres = np.split(points + drift.at(points) + own_shift, [1, 1 + len(manifold.raw_nodes)])
    raw_nodes, centres = raw_nodes.astype(np.float32), centres.astype(np.float32)
    return replace(manifold, mean=mean[0].copy(), nodes=unit(raw_nodes), raw_nodes=raw_nodes, centres=centres)


def carry_scatter(scatter: np.ndarray, drift: Drift) -> np.ndarray:
    """The scatter of the moved samples, exactly symmetric."""
    linear = np.eye(len(scatter)) + drift.slope
    moved = linear.T @ scatter @ linear
    return (moved + moved.T) / 2
