"""The keys of SEMA."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from hcsoinn.models.linear_head import LinearHeadSettings
from hcsoinn.models.plan import AdamAsAdamW
from hcsoinn.models.recipes.limits import (
    MAX_IMAGES,
    BatchSize,
    Block,
    Epochs,
    PositiveEpochs,
    Rank,
)


class Settings(LinearHeadSettings):
    batch_size: BatchSize = 32
    func_epoch: Epochs = 5
    init_lr: PositiveFloat = 0.005
    optimizer: AdamAsAdamW = "sgd"
    ffn_num: Rank = 16  # an adapter's rank

    rd_epoch: PositiveEpochs = 20
    rd_lr: PositiveFloat = 0.01
    rd_dim: Rank = 128  # the width of a descriptor's code
    buffer_size: Annotated[int, Field(ge=3, le=MAX_IMAGES)] = 500  # the last training errors in its record

    adapt_start_layer: Block = 9  # the blocks that may grow, both ends included
    adapt_end_layer: Block = 11
    detect_batch_size: BatchSize = 128
    exp_threshold: NonNegativeFloat = 2.0

    inert: ClassVar = {"ffn_adapter_type", "vpt_type", "prompt_token_num"}

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if self.adapt_start_layer > self.adapt_end_layer:
            raise ValueError("adapt_start_layer must not be above adapt_end_layer")
        return self
