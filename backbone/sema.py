"""SEMA's modules (Wang et al., CVPR 2025): a block's mixture of adapters, and the descriptors that make it grow.

h is a block's stream before norm2, [B, N, D], and m is its mean over the tokens, [B, D].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.backbone.adapter import Adapter


def plain_adapter(width: int, rank: int) -> Adapter:
    """The published code is given a scale and a dropout rate, and applies neither."""
    return Adapter(width, rank, scale=1.0, dropout=0.0)


class Descriptor(nn.Module):
    """A linear autoencoder of m, with a record of the errors that it made on its own task."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, code: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(width, code)
        self.decoder = nn.Linear(code, width)
        nn.init.zeros_(self.encoder.bias)
        nn.init.zeros_(self.decoder.bias)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("deviation", torch.zeros(()))

    def forward(self, m: Tensor) -> Tensor:
        """Each image's mean squared error, [B]."""
        return (self.decoder(self.encoder(m)) - m).square().mean(1)

    def record(self, errors: Tensor) -> None:
        if len(errors) > 2:
            self.deviation, self.mean = torch.std_mean(errors)

    def z_scores(self, m: Tensor) -> Tensor:
        """|error − μ| / σ, or 0 if the record has no spread to measure by."""
        return torch.where(self.deviation > 0, (self(m) - self.mean).abs() / self.deviation, 0)


class Expert(nn.Module):
    """What a block gains when it grows: an adapter, its row of the router, and its descriptor."""

    def __init__(self, width: int, rank: int, code: int) -> None:
        super().__init__()
        self.adapter = plain_adapter(width, rank)
        self.router = nn.Linear(width, 1)
        self.descriptor = Descriptor(width, code)


class Mixture(nn.Module):
    """Σ_k w_k · adapter_k(h), where w = softmax(router(m)) is each image's own."""

    def __init__(self, make_expert: Callable[[], Expert]) -> None:
        super().__init__()
        self.make_expert = make_expert
        self.experts: Any = nn.ModuleList([make_expert()])

    def grow(self) -> None:
        self.experts.append(self.make_expert().to(self.experts[0].router.weight.device))

    def forward(self, h: Tensor) -> Tensor:
        adapters = [expert.adapter for expert in self.experts]
        weights = _side_by_side([expert.router for expert in self.experts], h.mean(1)).softmax(1)  # [B, K]
        # The K adapters run as one that is K times as wide, with its hidden units weighted.
        hidden = F.relu(_side_by_side([adapter.down for adapter in adapters], h))
        hidden = (hidden.unflatten(2, (len(adapters), -1)) * weights[:, None, :, None]).flatten(2)  # [B, N, K · rank]
        bias = weights @ torch.stack([adapter.up.bias for adapter in adapters])
        return F.linear(hidden, torch.cat([adapter.up.weight for adapter in adapters], dim=1)) + bias[:, None]

    def novelty(self, m: Tensor) -> Tensor:
        """The batch's mean z-score under the descriptor that finds it least strange."""
        return torch.stack([expert.descriptor.z_scores(m).mean() for expert in self.experts]).min()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """The data decided how often a block grew, so only the saved keys can tell."""
        while f"{prefix}experts.{len(self.experts)}.router.weight" in state:
            self.grow()
        super()._load_from_state_dict(state, prefix, *rest)


def _side_by_side(layers: list[nn.Linear], x: Tensor) -> Tensor:
    """The layers' outputs, concatenated, from one product."""
    return F.linear(x, torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers]))
