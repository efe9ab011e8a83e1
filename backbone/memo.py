"""MEMO's two parts of a ViT: a trunk that all tasks share, and a branch for each."""

from copy import deepcopy

from torch import Tensor, nn

from hcsoinn.backbone.vit import NO_HOOK, ViT, run_block


class Trunk(nn.Module):
    """A copy of all that comes before the last block: images → [B, N, D]."""

    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.vit = deepcopy(vit)
        del self.vit.model.blocks[-1], self.vit.model.norm, self.vit.model.fc_norm

    def forward(self, images: Tensor) -> Tensor:
        return self.vit.blocks(self.vit.tokens(images))


class Branch(nn.Module):
    """A copy of the last block and the final norm: [B, N, D] → the class token [B, D]."""

    def __init__(self, vit: ViT, random_block: bool = False) -> None:
        super().__init__()
        self.block = deepcopy(vit.model.blocks[-1])
        self.norm = deepcopy(nn.Sequential(vit.model.norm, vit.model.fc_norm))
        self.kernels = deepcopy(vit.kernels)
        if random_block:
            for layer in self.block.modules():
                if isinstance(layer, nn.Linear | nn.LayerNorm):
                    layer.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(run_block(self.block, x, NO_HOOK, keep=1, kernels=self.kernels)[:, 0].float())
