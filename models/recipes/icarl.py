"""The keys of iCaRL."""

from pydantic import Field, PositiveFloat

from hcsoinn.models.recipes.limits import BatchSize, Epochs, Milestones
from hcsoinn.models.recipes.rehearsal import MilestoneSettings


class Settings(MilestoneSettings):
    init_epoch: Epochs = 20
    milestones: Milestones = Field([80, 120])
    batch_size: BatchSize = 128
    T: PositiveFloat = 2.0
