"""APER with a copy of the ViT, all of which trains."""

from copy import deepcopy

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models.aper import AperLearner, AperSettings


class Settings(AperSettings):
    tuned_epoch: NonNegativeInt = 6
    batch_size: PositiveInt = 128
    weight_decay: NonNegativeFloat = 0.05


class FullCopy(nn.Module):
    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.vit = deepcopy(vit)

    def forward(self, _frozen: ViT, images: Tensor) -> Tensor:
        return self.vit(images)


class Learner(AperLearner):
    def make_tuner(self) -> nn.Module:
        return FullCopy(self.backbone)
