"""APER with an adapter in each block: the variant that the HC-SOINN paper calls APER."""

from pydantic import PositiveInt
from torch import nn

from hcsoinn.backbone.adapter_set import AdapterSet
from hcsoinn.models.aper import AperLearner, AperSettings


class Settings(AperSettings):
    ffn_num: PositiveInt = 64  # the adapters' bottleneck


class Learner(AperLearner):
    settings: Settings

    def make_tuner(self) -> nn.Module:
        return AdapterSet(self.backbone, self.settings.ffn_num)
