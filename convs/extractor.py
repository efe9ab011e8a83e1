"""Frozen feature extractors: what every learner has as its backbone."""

import hashlib
from typing import Self

import torch
from torch import Tensor, nn


class Extractor(nn.Module):
    """Any timm model without its classifier: images [batch, 3, size, size] to float32 features [batch, width]."""

    def __init__(self, model: nn.Module, width: int, bfloat16: bool = False) -> None:
        super().__init__()
        self.model = model
        self.width = width
        self.low_precision = bfloat16

    @property
    def precision(self) -> str:
        return "bfloat16" if self.low_precision else "float32"

    def train(self, mode: bool = True) -> Self:
        """Frozen weights stay in evaluation mode, with their batch statistics. A copy that is unfrozen does not."""
        return super().train(mode and any(parameter.requires_grad for parameter in self.parameters()))

    def fingerprint(self) -> str:
        """Tells checkpoints apart, whatever file they came from, by the first row of each layer's weights."""
        rows = [layer.weight[0].flatten() for layer in self.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        return hashlib.sha256(b"".join(row.numpy(force=True).tobytes() for row in rows)).hexdigest()[:16]

    def autocast(self, x: Tensor) -> torch.autocast:
        """Only the backbone runs in bfloat16; heads and losses stay in float32."""
        return torch.autocast(x.device.type, torch.bfloat16, enabled=self.low_precision)

    def forward(self, images: Tensor) -> Tensor:
        with self.autocast(images):
            return self.model(images).to(torch.float32, copy=True)  # a view would keep every token
