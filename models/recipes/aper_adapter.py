"""The keys of APER with adapters."""

from pydantic import PositiveInt

from hcsoinn.models.recipes.aper import AperSettings


class Settings(AperSettings):
    ffn_num: PositiveInt = 64  # the adapters' bottleneck
