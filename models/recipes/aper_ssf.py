"""The keys of APER with scales and shifts."""

from hcsoinn.models.recipes.aper import AperSettings


class Settings(AperSettings):
    """It has none of its own."""
