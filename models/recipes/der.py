"""The keys of DER."""

from typing import ClassVar

from pydantic import NonNegativeInt

from hcsoinn.models.recipes.rehearsal import MilestoneSettings


class Settings(MilestoneSettings):
    epochs: NonNegativeInt = 10

    inert: ClassVar = {"T"}
