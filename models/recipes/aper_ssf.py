"""The keys of APER with scales and shifts."""

from hcsoinn.models.recipes.aper import AperSettings

Settings = AperSettings
