"""MEMO (Zhou et al., ICLR 2023), with LAMDA-PILOT's recipe.

A task's branch is one block. The blocks before it are shared, and train in the first task only.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from hcsoinn.backbone.memo import Branch, Trunk
from hcsoinn.backbone.vit import ViT
from hcsoinn.models.expansion import ExpandingLearner
from hcsoinn.models.rehearsal import MilestoneSettings
from hcsoinn.models.task import Batch, Task


class Settings(MilestoneSettings):
    alpha_aux: NonNegativeFloat = 1.0
    train_base: bool = False  # the trunk goes on training after the first task
    train_adaptive: bool = False  # and so do the old branches
    random_last_block: bool = False  # as in PILOT, whose loader never fills it

    inert: ClassVar = {"debug"}
    fixed: ClassVar = {"skip": (False, "the published code's checkpoints")}

    def caveats(self) -> list[str]:
        note = "random_last_block: the ViT's last block was trained from random weights"
        return super().caveats() + [note] * self.random_last_block


class Learner(ExpandingLearner):
    settings: Settings

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks, Branch(backbone, settings.random_last_block))
        self.trunk = Trunk(backbone)

    def fit(self, task: Task) -> Sequence[int]:
        with_trunk = task.index == 0 or self.settings.train_base
        trained = self.segments if self.settings.train_adaptive else [task.index]
        modules = [self.branches[segment] for segment in trained] + [self.trunk] * with_trunk
        self.train_modules(task, modules, self.settings.alpha_aux)
        return self.segments if with_trunk else trained

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        tokens = self.trunk(batch.images)
        with self.backbone.autocast(tokens):
            return torch.stack([self.branches[segment](tokens) for segment in segments], dim=1)
