"""The bottleneck adapter that APER, EASE and SEMA put beside a block's MLP (AdaptFormer; Chen et al., 2022)."""

import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.utils.distributed import Dropout


class Adapter(nn.Module):
    """scale · up(dropout(ReLU(down(h)))). It starts as a no-op: only `down.weight` is not zero."""

    def __init__(self, width: int, rank: int, scale: float = 0.1, dropout: float = 0.1) -> None:
        super().__init__()
        self.down = nn.Linear(width, rank)
        self.up = nn.Linear(rank, width)
        self.dropout = Dropout(dropout)
        self.scale = scale
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, h: Tensor) -> Tensor:
        return self.scale * self.up(self.dropout(F.relu(self.down(h))))
