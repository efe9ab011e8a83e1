"""The keys of MEMO."""

from typing import ClassVar

from pydantic import NonNegativeFloat

from hcsoinn.models.recipes.rehearsal import MilestoneSettings


class Settings(MilestoneSettings):
    alpha_aux: NonNegativeFloat = 1.0
    train_base: bool = False  # the trunk goes on training after the first task
    train_adaptive: bool = False  # and so do the old branches
    random_last_block: bool = False  # as in PILOT, whose loader never fills it

    inert: ClassVar = {"debug"}
    fixed: ClassVar = {"skip": (False, "the published code's checkpoints")}

    def caveats(self) -> list[str]:
        note = "random_last_block: the ViT's last block was trained from random weights"
        return [*super().caveats(), note] if self.random_last_block else super().caveats()
