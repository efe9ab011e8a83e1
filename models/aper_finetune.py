"""APER with a copy of the ViT, all of which trains."""

from copy import deepcopy

from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models.families.aper import AperLearner
from hcsoinn.models.recipes.aper_finetune import Settings


class FullCopy(nn.Module):
    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.vit = deepcopy(vit)

    def forward(self, _frozen: ViT, images: Tensor) -> Tensor:
        return self.vit(images)


class Learner(AperLearner):
    settings: Settings

    def make_tuner(self) -> nn.Module:
        return FullCopy(self.backbone)
