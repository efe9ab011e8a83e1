"""DER (Yan et al., CVPR 2021), as LAMDA-PILOT has it: the expansion alone, with no masks and no balanced retraining.

A task's branch is a whole ViT. It starts as the last task's, and is frozen after its own.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor

from hcsoinn.backbone.vit import ViT
from hcsoinn.models.families.expansion import ExpandingLearner
from hcsoinn.models.recipes.der import Settings
from hcsoinn.models.task import Batch, Task


class Learner(ExpandingLearner):
    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks, deepcopy(backbone))

    def fit(self, task: Task) -> Sequence[int]:
        self.train_modules(task, [self.branches[-1]])
        return [task.index]

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        return torch.stack([self.branches[segment](batch.images) for segment in segments], dim=1)

    @property
    def drifts(self) -> bool:
        return False
