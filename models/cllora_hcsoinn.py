"""CL-LoRA with HC-SOINN: a task's nodes live in its own branch. The shared LoRA moves them all, so STAR is on."""

from hcsoinn.models.recipes import cllora


class Settings(cllora.Settings):
    use_hc_soinn: bool = True
    use_feature_alignment: bool = True
