"""CODA-Prompt's pool (Smith et al., CVPR 2023): a prompt is a sum of components, weighted by the image's query."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class OrthogonalRows(nn.Module):
    """A matrix that gains rows task by task. Each task's rows are a parameter of their own, so old ones stay put."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.parts = nn.ParameterList()

    def forward(self) -> Tensor:
        return torch.cat(list(self.parts))

    @torch.no_grad()
    def grow(self, count: int) -> None:
        """Classical Gram–Schmidt on normal draws; only roughly orthogonal to old rows, which training has bent."""
        rows = self().cpu() if self.parts else torch.empty(0, self.width)
        for v in torch.randn(count, self.width):
            # Past `width` rows nothing is left to be orthogonal to.
            projection = (rows @ v / rows.square().sum(1)) @ rows if len(rows) < self.width else 0
            rows = torch.cat([rows, F.normalize(v - projection, dim=0)[None]])
        self.parts.append(nn.Parameter(rows[-count:].clone()))

    def penalty(self) -> Tensor:
        """mean((X Xᵀ − I)²)"""
        rows = self()
        return (rows @ rows.T - torch.eye(len(rows), device=rows.device)).square().mean()


class ComponentPool(nn.Module):
    """One block's components P, keys K and attention vectors A."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.keys = OrthogonalRows(width)
        self.attention = OrthogonalRows(width)
        self.components = OrthogonalRows(length * width)

    def forward(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """query [B, D] → the key prefix and the value prefix, [B, length / 2, D] each."""
        weights = F.cosine_similarity(query[:, None] * self.attention(), self.keys(), dim=2)  # [B, M], no softmax
        prompt = (weights @ self.components()).unflatten(1, (2, -1, query.shape[1]))
        return prompt[:, 0], prompt[:, 1]
