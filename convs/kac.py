"""KAC, the Kolmogorov–Arnold classifier (Hu et al., CVPR 2025): a linear layer on Gaussian bumps of each coordinate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.convs.linears import extended
from hcsoinn.utils.chunks import row_chunks

CHUNK = 512  # images scored at once, as φ is `num_grids` times as large as their features


class KAC(nn.Module):
    """W φ, where φ_ij = exp(−((z_i − g_j) / h)²), z = LayerNorm(f), and the centres g are h apart.

    It gains a row of W for each new class, normal with deviation `std`.
    """

    centres: Tensor

    def __init__(self, width: int, grid_min: float, grid_max: float, num_grids: int, std: float = 0.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.weight = nn.Parameter(torch.empty(0, width * num_grids))
        self.register_buffer("centres", torch.linspace(grid_min, grid_max, num_grids), persistent=False)
        self.spacing = (grid_max - grid_min) / (num_grids - 1)
        self.std = std

    def grow(self, n_classes: int) -> None:
        self.weight = extended(self.weight, self.std * torch.randn(n_classes, self.weight.shape[1]))

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([F.linear(self.bumps(part), self.weight) for part in row_chunks(features, CHUNK)])

    def bumps(self, features: Tensor) -> Tensor:
        """φ: [n, width] → [n, width · grids]"""
        offsets = (self.norm(features)[..., None] - self.centres) / self.spacing
        return torch.exp(-offsets.square()).flatten(1)
