"""The keys that the variants of APER share."""

from typing import ClassVar

from hcsoinn.models.plan import AdamAsAdamW, TrainingSettings
from hcsoinn.models.recipes.limits import (
    Epochs,
)


class AperSettings(TrainingSettings):
    tuned_epoch: Epochs = 20
    optimizer: AdamAsAdamW = "sgd"

    inert: ClassVar = {"ffn_num", "vpt_type", "prompt_token_num"}  # except in the variant that declares them
