"""The keys of EASE with HC-SOINN."""

from hcsoinn.models.recipes import ease


class Settings(ease.Settings):
    use_hc_soinn: bool = True
