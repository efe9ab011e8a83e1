"""MEMO (Zhou et al., ICLR 2023), with LAMDA-PILOT's recipe.

A task's branch is one block. The blocks before it are shared, and train in the first task only.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hcsoinn.backbone.memo import Branch, Trunk
from hcsoinn.backbone.vit import ViT
from hcsoinn.models.families.expansion import ExpandingLearner
from hcsoinn.models.recipes.memo import Settings
from hcsoinn.models.task import Batch, Task


class Learner(ExpandingLearner):
    settings: Settings

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks, Branch(backbone, settings.random_last_block))
        self.trunk = Trunk(backbone)

    def fit(self, task: Task) -> Sequence[int]:
        with_trunk = task.index == 0 or self.settings.train_base
        trained = self.segments if self.settings.train_adaptive else [task.index]
        modules = [self.branches[segment] for segment in trained]
        if with_trunk:
            modules.append(self.trunk)
        self.train_modules(task, modules, self.settings.alpha_aux)
        return self.segments if with_trunk else trained

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        tokens = self.trunk(batch.images)
        with self.backbone.autocast(tokens):
            return torch.stack([self.branches[segment](tokens) for segment in segments], dim=1)

    @property
    def drifts(self) -> bool:
        return self.settings.train_base or self.settings.train_adaptive
