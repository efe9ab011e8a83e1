"""SimpleCIL with HC-SOINN. The backbone is frozen, so nothing drifts and STAR stays off."""

from hcsoinn.models.recipes import simplecil


class Settings(simplecil.Settings):
    use_hc_soinn: bool = True
