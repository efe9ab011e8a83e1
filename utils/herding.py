"""Herding (Welling, 2009), as iCaRL uses it to choose the samples that stand for a class."""

import torch
from torch import Tensor


def herd(features: Tensor, mean: Tensor, count: int) -> list[int]:
    """Rows of features [n, width], in the order that keeps their running mean nearest to `mean`. At most `count`."""
    deviations = features - mean
    squared_lengths, total = deviations.square().sum(dim=1), torch.zeros_like(mean)
    chosen: list[int] = []
    for _ in range(min(count, len(features))):
        # This is ‖total + deviation‖², less a constant.
        chosen.append(int((squared_lengths + 2 * deviations @ total).argmin()))
        total += deviations[chosen[-1]]
        squared_lengths[chosen[-1]] = torch.inf
    return chosen
