"""APER with prompt tokens, in every block (deep) or before the first (shallow)."""

from torch import nn

from hcsoinn.backbone.vpt import VPT
from hcsoinn.models.families.aper import AperLearner
from hcsoinn.models.recipes.aper_vpt import Settings


class Learner(AperLearner):
    settings: Settings

    def make_tuner(self) -> nn.Module:
        return VPT(self.backbone, self.settings.prompt_token_num, deep=self.settings.vpt_type == "deep")
