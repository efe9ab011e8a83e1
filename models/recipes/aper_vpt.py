"""The keys of APER with prompt tokens."""

from typing import Literal

from pydantic import field_validator

from hcsoinn.models.recipes.aper import AperSettings
from hcsoinn.models.recipes.limits import (
    PromptLength,
)


class Settings(AperSettings):
    vpt_type: Literal["deep", "shallow"] = "deep"
    prompt_token_num: PromptLength = 5

    @field_validator("vpt_type", mode="before")
    @classmethod
    def _in_any_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name
