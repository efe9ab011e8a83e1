"""An adapter in every block: APER trains one such set, and EASE one for each task."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hcsoinn.backbone.adapter import Adapter
from hcsoinn.backbone.vit import Hook, ViT


class AdapterSet(nn.Module):
    def __init__(self, vit: ViT, rank: int) -> None:
        super().__init__()
        self.adapters = nn.ModuleList(Adapter(vit.width, rank) for _ in range(vit.depth))

    def forward(self, vit: ViT, images: Tensor) -> Tensor:
        return adapted_features(vit, images, [self])[:, 0]


def adapted_features(vit: ViT, images: Tensor, sets: Iterable[AdapterSet | None]) -> Tensor:
    """The feature under each set, or the frozen one for None: [B, sets, D].

    An adapter only adds to its block's output, so all of them share block 0.
    """
    streams = []

    def listen(h: Tensor) -> Tensor:
        streams.append(h)
        return torch.zeros_like(h[:, :1])

    trunk = vit.blocks(vit.tokens(images), {0: Hook(branch=listen)}, stop=1)
    features = []
    for own in sets:
        x, hooks = trunk, {}
        if own is not None:
            x = trunk + own.adapters[0](streams[0])
            hooks = {block: Hook(branch=adapter) for block, adapter in enumerate(own.adapters)}
        features.append(vit.feature(vit.blocks(x, hooks, start=1, class_only=True)))
    return torch.stack(features, dim=1)
