"""APER with prompt tokens, in every block (deep) or before the first (shallow)."""

from typing import Literal

from pydantic import PositiveInt, field_validator
from torch import nn

from hcsoinn.backbone.vpt import VPT
from hcsoinn.models.aper import AperLearner, AperSettings


class Settings(AperSettings):
    vpt_type: Literal["deep", "shallow"] = "deep"
    prompt_token_num: PositiveInt = 5

    @field_validator("vpt_type", mode="before")
    @classmethod
    def _in_any_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name


class Learner(AperLearner):
    settings: Settings

    def make_tuner(self) -> nn.Module:
        return VPT(self.backbone, self.settings.prompt_token_num, deep=self.settings.vpt_type == "deep")
