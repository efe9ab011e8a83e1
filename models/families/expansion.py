"""What DER and MEMO share. Each task adds a branch, and so a segment; one linear layer reads them all.

An auxiliary layer on the newest branch alone tells the task's classes from each other, and from "any old class".
"""

from collections.abc import Iterable
from copy import deepcopy

import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models.families.rehearsal import RehearsalLearner, cross_entropy_all, grown_linear
from hcsoinn.models.recipes.rehearsal import MilestoneSettings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step


class ExpandingLearner(RehearsalLearner):
    settings: MilestoneSettings
    head: nn.Linear

    def __init__(self, settings: MilestoneSettings, backbone: ViT, n_tasks: int, first_branch: nn.Module) -> None:
        super().__init__(settings, backbone, n_tasks)
        self.branches = nn.ModuleList([first_branch])

    def grow(self, classes: range) -> None:
        super().grow(classes)
        if classes.start:
            self.branches.append(deepcopy(self.branches[-1]))
        width = len(self.branches) * self.backbone.width
        self.head = grown_linear(width, classes.stop, self.head if classes.start else None)

    def train_modules(self, task: Task, modules: Iterable[nn.Module], aux_weight: float = 1.0) -> None:
        """Train these, with the linear layer."""
        auxiliary = grown_linear(self.backbone.width, 1 + len(task.classes)).to(task.loader.machine.device)

        def objective(batch: Batch) -> Step:
            features = self.embed(batch, self.segments)
            if task.index == 0:
                return cross_entropy_all(self.scores(features), batch)
            targets = (batch.labels - task.classes.start + 1).clamp(min=0)
            aux_loss = F.cross_entropy(auxiliary(features[:, -1]), targets)
            return cross_entropy_all(self.scores(features), batch, aux_weight * aux_loss)

        trained = nn.ModuleList([*modules, self.head, auxiliary])
        self.rehearse(task, trained.parameters(), objective, self.settings.task_plan(task.index))

    def scores(self, features: Tensor) -> Tensor:
        return self.head(features.flatten(1))

    def space(self, task: int) -> range:
        return range(task + 1)
