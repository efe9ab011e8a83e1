"""The keys of CODA-Prompt."""

import math
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Strict

from hcsoinn.models.engine.settings import Seeds
from hcsoinn.models.linear_head import LinearHeadSettings
from hcsoinn.models.plan import Optimizer

PoolSize = Annotated[int, Field(gt=0, strict=False)]  # not strict: PILOT's files write 8.0
PromptLength = Annotated[PoolSize, Field(multiple_of=2)]


class Settings(LinearHeadSettings):
    seed: Seeds = Field([0])
    shuffle: bool = False
    tuned_epoch: NonNegativeInt = 20
    batch_size: PositiveInt = 128
    init_lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    optimizer: Optimizer = "adam"
    # Components for all tasks together, rows of a prompt, weight of the orthogonality penalty.
    prompt_param: Annotated[tuple[PoolSize, PromptLength, NonNegativeFloat], Strict(False)] = (100, 8, 0.0)

    inert: ClassVar = {"reinit_optimizer", "drop", "drop_path"}

    def rate(self, lr: float, epoch: int, epochs: int) -> float:
        """CODA's own cosine, which lags one epoch and ignores `min_lr`."""
        if self.scheduler == "constant" or epoch == 0:
            return lr
        return lr * math.cos(99 * math.pi * (epoch - 1) / (200 * (epochs - 1)))
