"""The keys of iCaRL."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from hcsoinn.models.recipes.rehearsal import MilestoneSettings


class Settings(MilestoneSettings):
    init_epoch: NonNegativeInt = 20
    milestones: list[PositiveInt] = Field([80, 120])
    batch_size: PositiveInt = 128
    T: PositiveFloat = 2.0
