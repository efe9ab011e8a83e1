"""DualPrompt with HC-SOINN. Every task trains the general prompt, so features drift and STAR is on.

An anchor chooses its expert prompt as a test image does, so it tracks the feature that test images have.
"""

from hcsoinn.models.recipes import dualprompt


class Settings(dualprompt.Settings):
    use_hc_soinn: bool = True
    use_feature_alignment: bool = True
