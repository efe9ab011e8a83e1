"""SSF (Lian et al., NeurIPS 2022): a scale and a shift for each channel, after each of the ViT's layers."""

import torch
from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT


class ScaleShift(nn.Module):
    """γ x + β. It starts near the identity, but not at it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(width))
        self.shift = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, self.scale, x)


class SSF(nn.Module):
    """A `ScaleShift` after the patch projection, and after every linear layer and LayerNorm."""

    def __init__(self, vit: ViT) -> None:
        super().__init__()
        widths = {"patch_embed": vit.width} | {
            name: len(layer.weight)
            for name, layer in vit.model.named_modules()
            if isinstance(layer, nn.Linear | nn.LayerNorm)
        }
        self.layers = list(widths)
        self.sites = nn.ModuleList(map(ScaleShift, widths.values()))

    def forward(self, vit: ViT, images: Tensor) -> Tensor:
        after = {vit.model.get_submodule(name): site for name, site in zip(self.layers, self.sites, strict=True)}
        return vit.followed_by(after)(images)
