"""From a head's scores to probabilities, and to whether an image is of a known class. It needs only NumPy."""

from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from hcsoinn.utils.errors import UserError

KNOWN_RATE = 0.95  # the default share of known classes' images that count as known
SHARES = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Calibration:
    """Probabilities are softmax(scores / temperature). An image is known if its top score reaches a threshold."""

    temperature: float
    percentiles: tuple[float, ...]  # of the top score of new images of known classes, from the 0th to the 100th

    def __post_init__(self) -> None:
        if not 0 < self.temperature < np.inf:
            raise ValueError("the temperature must be positive")
        if len(self.percentiles) != len(SHARES) or not np.isfinite(self.percentiles).all():
            raise ValueError(f"expected {len(SHARES)} percentiles")

    @classmethod
    def of(cls, temperature: float, held_out: np.ndarray, stranger: float, learned: float) -> Self:
        """From the top scores [n] of held-out images, a stranger's typical top score, and a learned image's.

        A new image is as likely to fall into any of the n + 1 gaps around the n scores. The two outer gaps end at the
        two typical scores, so a model with few held-out images, or with none, errs toward calling an image known.
        """
        ends = np.min(held_out, initial=min(stranger, learned)), np.max(held_out, initial=learned)
        return cls(temperature, tuple(np.quantile([*ends, *held_out], SHARES).tolist()))

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """[..., classes] to the same shape."""
        weights = np.exp((scores - scores.max(axis=-1, keepdims=True)).astype(np.float64) / self.temperature)
        return (weights / weights.sum(axis=-1, keepdims=True)).astype(np.float32)

    def threshold(self, known_rate: float = KNOWN_RATE) -> float:
        """The top score that this share of known classes' images reach."""
        check_known_rate(known_rate)
        return -np.inf if known_rate == 1 else float(np.interp(1 - known_rate, SHARES, self.percentiles))

    def is_known(self, scores: np.ndarray, known_rate: float = KNOWN_RATE) -> np.ndarray:
        """[..., classes] to booleans [...]."""
        return scores.max(axis=-1) >= self.threshold(known_rate)


def check_known_rate(rate: float) -> float:
    if not (isinstance(rate, Real) and 0 < rate <= 1):
        raise UserError(f"the known rate is a share above 0 and at most 1, such as {KNOWN_RATE}; got {rate!r}")
    return rate
