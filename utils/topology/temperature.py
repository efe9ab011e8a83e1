"""Temperature scaling (Guo et al., 2017): probabilities are softmax(scores / T), with T fitted to held-out scores."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

COLDEST, HOTTEST = 1e-4, 1e3  # the range of T, for scores on the scale of a cosine
DEFAULT_TEMPERATURE = 0.05  # where nothing can be held out


def fit_temperature(scores: np.ndarray, columns: np.ndarray) -> float:
    """The T of least cross-entropy, for held-out scores [n, classes] whose true classes are in `columns` [n].

    As in Platt's scaling, one sample in n + 2 is taken to be of its nearest rival, so that T stays above zero when no
    sample is misclassified. A score of minus infinity stands for a class that the sample could not be given.
    """
    scores, rows = np.array(scores, dtype=np.float64), np.arange(len(scores))
    own = scores[rows, columns]
    rival = np.where(np.arange(scores.shape[1]) == np.asarray(columns)[:, None], -np.inf, scores).max(axis=1)
    usable = np.isfinite(own) & np.isfinite(rival)
    if not usable.any():
        return DEFAULT_TEMPERATURE
    scores, own, rival = scores[usable], own[usable], rival[usable]
    target, finite = np.mean(own + (rival - own) / (len(own) + 2)), np.nan_to_num(scores, neginf=0)

    def excess(log_temperature: float) -> float:
        """The slope of the cross-entropy in 1 / T: the expected score, less the true class's. It falls as T rises."""
        return np.mean(np.sum(softmax(scores / np.exp(log_temperature), axis=1) * finite, axis=1)) - target

    low, high = np.log([COLDEST, HOTTEST])
    if excess(high) >= 0:  # the scores are no better than chance
        return HOTTEST
    if excess(low) <= 0:
        return COLDEST
    return float(np.exp(brentq(excess, low, high, xtol=1e-8)))
