"""The keys of CODA-Prompt."""

import math
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, Strict, model_validator

from hcsoinn.models.engine.settings import Seeds
from hcsoinn.models.linear_head import LinearHeadSettings
from hcsoinn.models.plan import Optimizer
from hcsoinn.models.recipes.limits import (
    BatchSize,
    Epochs,
    PoolSize,
    PromptLength,
)

Components = Annotated[PoolSize, Strict(False)]  # not strict: PILOT's files write 8.0
EvenLength = Annotated[PromptLength, Strict(False), Field(multiple_of=2)]
MAX_POOL_TOKENS = 16_000  # components × length; each such token is a vector in each of five blocks


class Settings(LinearHeadSettings):
    seed: Seeds = Field([0])
    shuffle: bool = False
    tuned_epoch: Epochs = 20
    batch_size: BatchSize = 128
    init_lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    optimizer: Optimizer = "adam"
    # Components for all tasks together, rows of a prompt, weight of the orthogonality penalty.
    prompt_param: Annotated[tuple[Components, EvenLength, NonNegativeFloat], Strict(False)] = (100, 8, 0.0)

    inert: ClassVar = {"reinit_optimizer", "drop", "drop_path"}

    @model_validator(mode="after")
    def _check_pool(self) -> Self:
        components, length, _ = self.prompt_param
        if components * length > MAX_POOL_TOKENS:
            raise ValueError(f"prompt_param: {components} components of {length} tokens are over {MAX_POOL_TOKENS:,}")
        return self

    def rate(self, lr: float, epoch: int, epochs: int) -> float:
        """CODA's own cosine, which lags one epoch and ignores `min_lr`."""
        if self.scheduler == "constant" or epoch == 0:
            return lr
        return lr * math.cos(99 * math.pi * (epoch - 1) / (200 * (epochs - 1)))
