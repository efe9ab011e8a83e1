"""Held-out scores for a classifier that keeps no samples, by cross-validation on samples rebuilt from its clusters.

A cluster of one is a sample, so a class of at most `k_init` samples comes back as it was. A larger cluster gives its
centre plus noise. Neither the labels nor the order in which the classes arrived play a part.
"""

import zlib
from collections.abc import Callable, Collection

import numpy as np

from hcsoinn.utils.topology.inputs import LONGEST, SHORTEST
from hcsoinn.utils.topology.manifold import Manifold
from hcsoinn.utils.topology.sphere import lengths, unit

FOLDS = 5
MOST_SAMPLES, MOST_OF_A_CLASS, MOST_CLASSES = 6000, 100, 200  # These bound the time that it takes.
ENOUGH = 2000  # No further fold is run once this many samples have been held out.

type FitAndScore = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # (X, y, queries) → scores


def held_out_scores(
    manifolds: Collection[Manifold], scatter: np.ndarray | None, fit_and_score: FitAndScore
) -> tuple[np.ndarray, np.ndarray]:
    """Scores [n, some classes] of samples that a fold left out, and the column of each one's class [n]."""
    # Classes are chosen in a pseudo-random order that depends on their means alone.
    chosen = sorted(manifolds, key=lambda each: zlib.crc32(each.mean.astype(np.float32).tobytes()))[:MOST_CLASSES]
    size, rng = min(MOST_OF_A_CLASS, MOST_SAMPLES // len(chosen)), np.random.default_rng(0)
    if any(each.sizes.max() > 1 for each in chosen):
        axes = _noise_axes(chosen, scatter, rng)
    else:
        axes = np.empty((0, len(chosen[0].mean)), dtype=np.float32)
    classes = [samples for each in chosen if len(samples := _rebuild(each, size, axes, rng))]
    scores, columns = [np.empty((0, max(1, len(classes))))], [np.empty(0, dtype=np.int64)]
    if len(classes) < 2:
        return scores[0], columns[0]
    X, y = np.concatenate(classes), np.repeat(np.arange(len(classes)), [len(own) for own in classes])
    # A fold is a run of neighbours, which may be near-copies. A class's only sample is never left out.
    folds = np.concatenate([np.arange(len(own)) * FOLDS // len(own) if len(own) > 1 else [-1] for own in classes])
    for fold in range(FOLDS):
        held = folds == fold
        if held.any() and sum(map(len, columns)) < ENOUGH:
            scores.append(fit_and_score(X[~held], y[~held], X[held]))
            columns.append(y[held])
    return np.concatenate(scores), np.concatenate(columns)


def _noise_axes(manifolds: list[Manifold], scatter: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Rows whose random mixtures vary as samples do. Without a scatter, the clusters' deviations have to show that."""
    if scatter is None:
        deviations = np.concatenate([each.centres[:MOST_OF_A_CLASS] - each.mean for each in manifolds])
        return unit(rng.permutation(deviations)[:ENOUGH]).astype(np.float32)
    variances, axes = np.linalg.eigh(scatter / (scatter.trace() or 1))
    return ((axes * np.sqrt(variances.clip(min=0))) @ axes.T).astype(np.float32)  # the root, which has no free signs


def _rebuild(manifold: Manifold, size: int, axes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """At most `size` samples [n, width] of a class that would give about these clusters."""
    sizes = manifold.sizes
    if sizes.max() == 1:
        samples = manifold.centres[np.linspace(0, len(sizes) - 1, min(size, len(sizes))).round().astype(np.int64)]
    else:
        members = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))[:size]
        noise = rng.standard_normal((len(members), len(axes)), dtype=np.float32) @ axes
        # The members of a whole cluster average to its centre, and those of a part of it do so in part.
        together = members[:, None] == members
        drawn = together.sum(axis=1, keepdims=True)
        noise -= (1 - np.sqrt(1 - drawn / sizes[members, None])) * (together @ noise) / drawn
        # The cohesion is the cosine of the angle between a cluster's centre and its members.
        reach = lengths(manifold.centres) * np.tan(np.arccos(manifold.cohesion.clip(0.1, 1)))
        samples = manifold.centres[members] + reach[members, None] * unit(noise)
    length = lengths(samples)
    return samples[(length > SHORTEST) & (length < LONGEST)]
