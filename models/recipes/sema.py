"""The keys of SEMA."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hcsoinn.models.linear_head import LinearHeadSettings
from hcsoinn.models.plan import AdamAsAdamW


class Settings(LinearHeadSettings):
    batch_size: PositiveInt = 32
    func_epoch: NonNegativeInt = 5
    init_lr: PositiveFloat = 0.005
    optimizer: AdamAsAdamW = "sgd"
    ffn_num: PositiveInt = 16  # an adapter's rank

    rd_epoch: PositiveInt = 20
    rd_lr: PositiveFloat = 0.01
    rd_dim: PositiveInt = 128  # the width of a descriptor's code
    buffer_size: Annotated[int, Field(ge=3)] = 500  # how many of its last training errors make its record

    adapt_start_layer: NonNegativeInt = 9  # the blocks that may grow, both ends included
    adapt_end_layer: NonNegativeInt = 11
    detect_batch_size: PositiveInt = 128
    exp_threshold: NonNegativeFloat = 2.0

    inert: ClassVar = {"ffn_adapter_type", "vpt_type", "prompt_token_num"}

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if self.adapt_start_layer > self.adapt_end_layer:
            raise ValueError("adapt_start_layer must not be above adapt_end_layer")
        return self
