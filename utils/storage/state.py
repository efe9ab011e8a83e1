"""What a head hands over to be saved. Its names are part of the saved format, so they never change."""

from typing import Any

import numpy as np
import torch

State = dict[str, Any]  # nested, with arrays, tensors and JSON values as leaves; an array may come back as a tensor


def split(rows: Any, counts: Any) -> list[np.ndarray]:
    """Undo a concatenation over classes. Each part owns its memory."""
    return [part.copy() for part in np.split(as_array(rows), np.cumsum(as_array(counts)))[:-1]]


def as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def count_bytes(state: Any) -> int:
    """The size of all the arrays and tensors in a state."""
    if isinstance(state, dict):
        return sum(map(count_bytes, state.values()))
    if isinstance(state, list | tuple):
        return sum(map(count_bytes, state))
    return state.nbytes if isinstance(state, np.ndarray | torch.Tensor) else 0
