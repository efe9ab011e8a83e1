"""The keys that the variants of APER share."""

from typing import ClassVar

from pydantic import NonNegativeInt

from hcsoinn.models.plan import AdamAsAdamW, TrainingSettings


class AperSettings(TrainingSettings):
    tuned_epoch: NonNegativeInt = 20
    optimizer: AdamAsAdamW = "sgd"

    inert: ClassVar = {"ffn_num", "vpt_type", "prompt_token_num"}  # except in the variant that declares them
