"""The linear and cosine classifier layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.utils.classifiers.ncm import cosines


def extended(parameter: Tensor, rows: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.cat([parameter.detach(), rows.detach().to(parameter)]))


class GrowingLinear(nn.Module):
    """A linear layer that gains a row for each new class.

    Weights start uniform in ±1/√width, or normal with deviation `std`. Biases start like the former, or at zero.
    """

    def __init__(self, width: int, std: float | None = None, zero_bias: bool = False) -> None:
        super().__init__()
        self.std, self.zero_bias = std, zero_bias
        self.weight = nn.Parameter(torch.empty(0, width))
        self.bias = nn.Parameter(torch.empty(0))

    def grow(self, n_classes: int) -> None:
        fresh = nn.Linear(self.weight.shape[1], n_classes)
        if self.std is not None:
            nn.init.normal_(fresh.weight, std=self.std)
        if self.zero_bias:
            nn.init.zeros_(fresh.bias)
        self.weight, self.bias = extended(self.weight, fresh.weight), extended(self.bias, fresh.bias)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class CosineLinear(nn.Module):
    """σ · cos(f, w_c). The scale σ is learned and starts at 1, so the first logits lie in [−1, 1]."""

    def __init__(self, width: int, n_classes: int) -> None:
        super().__init__()
        self.weight = nn.Linear(width, n_classes, bias=False).weight
        self.sigma = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        return self.sigma * cosines(features, self.weight)
