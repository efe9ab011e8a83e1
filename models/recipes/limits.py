"""The types of a method's sizes. Each limit is far above any published recipe, and stops a slip at once."""

from typing import Annotated

from pydantic import Field

MAX_EPOCHS = 2000
MAX_BLOCKS = 256
MAX_IMAGES = 10_000_000

Epochs = Annotated[int, Field(ge=0, le=MAX_EPOCHS)]
PositiveEpochs = Annotated[int, Field(gt=0, le=MAX_EPOCHS)]
Milestones = Annotated[list[PositiveEpochs], Field(max_length=MAX_EPOCHS)]
Decay = Annotated[float, Field(gt=0, le=1)]  # of the learning rate, at each milestone
BatchSize = Annotated[int, Field(gt=0, le=8192)]
Rank = Annotated[int, Field(gt=0, le=1024)]  # the width of a bottleneck
PromptLength = Annotated[int, Field(gt=0, le=256)]  # in tokens
PoolSize = Annotated[int, Field(gt=0, le=2000)]  # the prompts, or their components, of all tasks together
Block = Annotated[int, Field(ge=0, lt=MAX_BLOCKS)]
Blocks = Annotated[list[Block], Field(max_length=MAX_BLOCKS)]
