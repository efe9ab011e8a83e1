"""APER (adapters) with HC-SOINN, on the pair of features. Nothing trains after the first task, so STAR stays off."""

from hcsoinn.models.recipes import aper_adapter


class Settings(aper_adapter.Settings):
    use_hc_soinn: bool = True
