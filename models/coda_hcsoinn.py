"""CODA-Prompt with HC-SOINN. Each task adds components to every image's prompt, so features drift and STAR is on."""

from hcsoinn.models.recipes import coda_prompt


class Settings(coda_prompt.Settings):
    use_hc_soinn: bool = True
    use_feature_alignment: bool = True
