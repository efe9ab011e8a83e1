"""APER with a scale and a shift after each layer."""

from torch import nn

from hcsoinn.backbone.ssf import SSF
from hcsoinn.models.aper import AperLearner


class Learner(AperLearner):
    def make_tuner(self) -> nn.Module:
        return SSF(self.backbone)
