"""APER with a scale and a shift after each layer."""

from torch import nn

from hcsoinn.backbone.ssf import SSF
from hcsoinn.models.families.aper import AperLearner
from hcsoinn.models.recipes.aper_ssf import Settings


class Learner(AperLearner):
    settings: Settings

    def make_tuner(self) -> nn.Module:
        return SSF(self.backbone)
