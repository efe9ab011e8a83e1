"""Transport: an affine model of how features moved, fitted to samples that were embedded before and after."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hcsoinn.utils.topology.manifold import Manifold
from hcsoinn.utils.topology.sphere import unit

RIDGES = 10.0 ** np.arange(-9, 3.5, 0.5)  # ρ, in units of the mean variance
FOLDS = 5
NOISE = 1e-6  # a relative spread below this is rounding, and shows no slope
ANCHOR_PRIOR = 2  # k anchors move their class by the sum of their residuals over k + this


class Drift(NamedTuple):
    """x moves by shift + (x − centre) @ slope."""

    centre: np.ndarray  # [width]
    shift: np.ndarray  # [width]
    slope: np.ndarray  # [width, width]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.shift + (points - self.centre) @ self.slope


def fit_drift(before: np.ndarray, moves: np.ndarray, classes: list[np.ndarray], ridge: float | None) -> Drift:
    """Ridge regression of moves on positions, both [n, width], shrunk toward a plain shift."""
    if ridge is None:
        groups = classes if len(classes) > 1 else np.array_split(np.arange(len(before)), min(FOLDS, len(before)))
        folds = [np.concatenate(groups[first::FOLDS]) for first in range(min(FOLDS, len(groups)))]
        ridge = RIDGES[sum(_errors(before, moves, held) for held in folds).argmin()] if len(folds) > 1 else 1
    centre, shift, variances, axes, loads = _decompose(before, moves)
    return Drift(centre, shift, axes @ (loads / (variances + ridge)[:, None]))


def carry(manifold: Manifold, drift: Drift, residuals: np.ndarray) -> Manifold:
    """Move a class by the drift, and by what that leaves unexplained of its anchors' moves [anchors, width]."""
    extra = residuals.sum(axis=0) / (len(residuals) + ANCHOR_PRIOR)
    mean, raw_nodes, centres = (x + drift(x) + extra for x in (manifold.mean, manifold.raw_nodes, manifold.centres))
    raw_nodes, centres = raw_nodes.astype(np.float32), centres.astype(np.float32)
    return replace(manifold, mean=mean, nodes=unit(raw_nodes), raw_nodes=raw_nodes, centres=centres)


def carry_scatter(scatter: np.ndarray, drift: Drift) -> np.ndarray:
    linear = np.eye(len(scatter)) + drift.slope
    moved = linear.T @ scatter @ linear
    return (moved + moved.T) / 2


def _decompose(before: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, ...]:
    centre, shift = before.mean(axis=0), moves.mean(axis=0)
    deviations = before - centre
    variances, axes = np.linalg.eigh(deviations.T @ deviations)
    real = variances > NOISE**2 * np.square(before).sum() / len(centre)
    scale, variances, axes = variances.mean(), variances[real], axes[:, real]
    return centre, shift, variances / scale, axes, axes.T @ (deviations.T @ (moves - shift)) / scale


def _errors(before: np.ndarray, moves: np.ndarray, held: np.ndarray) -> np.ndarray:
    """For each of RIDGES, the squared error on the held rows of a fit to the others, less a constant."""
    centre, shift, variances, axes, loads = _decompose(np.delete(before, held, 0), np.delete(moves, held, 0))
    positions, gains = (before[held] - centre) @ axes, 1 / (variances + RIDGES[:, None])
    linear = (positions * ((moves[held] - shift) @ loads.T)).sum(axis=0)
    return ((gains @ ((positions.T @ positions) * (loads @ loads.T)) - 2 * linear) * gains).sum(axis=1)
