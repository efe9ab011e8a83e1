"""SEMA with HC-SOINN. Features drift whenever a block grows, so STAR is on. In other tasks it embeds nothing."""

from hcsoinn.models.recipes import sema


class Settings(sema.Settings):
    use_hc_soinn: bool = True
    use_feature_alignment: bool = True
