"""The keys of APER with adapters."""

from hcsoinn.models.recipes.aper import AperSettings
from hcsoinn.models.recipes.limits import Rank


class Settings(AperSettings):
    ffn_num: Rank = 64  # the adapters' bottleneck
