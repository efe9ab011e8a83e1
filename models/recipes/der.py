"""The keys of DER."""

from typing import ClassVar

from hcsoinn.models.recipes.limits import (
    Epochs,
)
from hcsoinn.models.recipes.rehearsal import MilestoneSettings


class Settings(MilestoneSettings):
    epochs: Epochs = 10

    inert: ClassVar = {"T"}
