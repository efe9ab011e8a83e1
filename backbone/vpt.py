"""Visual prompt tuning (Jia et al., ECCV 2022): learned tokens, with no position, after an image's own."""

import torch
from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT


class VPT(nn.Module):
    """Deep: each block replaces the prompt with its own. Shallow: block 0's is carried through all blocks."""

    def __init__(self, vit: ViT, length: int, deep: bool) -> None:
        super().__init__()
        self.prompts = nn.Parameter(torch.zeros(vit.depth if deep else 1, length, vit.width))

    def forward(self, vit: ViT, images: Tensor) -> Tensor:
        x = vit.tokens(images)
        own = x.shape[1]
        for block, prompt in enumerate(self.prompts):
            last = block == len(self.prompts) - 1
            x = torch.cat([x[:, :own], prompt.expand(x.shape[0], -1, -1)], dim=1)
            x = vit.blocks(x, start=block, stop=None if last else block + 1, class_only=last)
        return vit.feature(x)
