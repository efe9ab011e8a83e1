"""Geometry on the unit sphere."""

import math

import numpy as np


def lengths(vectors: np.ndarray) -> np.ndarray:
    """The Euclidean length of each row."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def unit(vectors: np.ndarray) -> np.ndarray:
    """Rows scaled to unit length. A zero row stays zero, so its cosine to anything is 0."""
    length = lengths(vectors)
    return vectors / np.where(length > 0, length, 1)[:, None]


def slerp_weights(cosine: float, rate: float) -> tuple[float, float]:
    """The (a, b) with SLERP(v, z, rate) = a v + b z, for unit vectors v and z at this cosine (Eq. 6)."""
    if abs(cosine) > 0.9995:  # the sine below vanishes: take a linear step and renormalise
        squared = 1 - 2 * rate * (1 - rate) * (1 - cosine)
        if squared < 1e-6:  # halfway between opposite vectors there is no direction
            return 1.0, 0.0
        length = math.sqrt(squared)
        return (1 - rate) / length, rate / length
    angle = math.acos(cosine)
    sine = math.sin(angle)
    return math.sin((1 - rate) * angle) / sine, math.sin(rate * angle) / sine
