"""Work on many rows in parts of bounded memory."""

import torch
from torch import Tensor


def row_chunks(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    """`rows.split(size)`, except in an export: a graph serves any batch size, so it cannot know how many parts."""
    return (rows,) if torch.compiler.is_exporting() else rows.split(size)
