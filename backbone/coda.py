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
        old = F.normalize(self().cpu(), dim=1) if self.parts else torch.empty(0, self.width)
        draws = torch.randn(count, self.width)
        rows = draws - (draws @ old.T) @ old
        for index, draw in enumerate(draws):
            if len(old) + index < self.width:
                rows[index] = F.normalize(rows[index] - (rows[:index] @ draw) @ rows[:index], dim=0)
            else:  # nothing is left to be orthogonal to
                rows[index] = F.normalize(draw, dim=0)
        self.parts.append(nn.Parameter(rows))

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
        # cos(q ⊙ A_m, K_m) from two products, which spares a tensor [B, M, D]. There is no softmax.
        attention, keys = self.attention(), F.normalize(self.keys(), dim=1)
        lengths = (query.square() @ attention.square().T).clamp(min=1e-16).sqrt()
        weights = query @ (attention * keys).T / lengths  # [B, M]
        prompt = (weights @ self.components()).unflatten(1, (2, -1, query.shape[1]))
        return prompt[:, 0], prompt[:, 1]
