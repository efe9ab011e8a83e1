"""iCaRL (Rebuffi et al., CVPR 2017), as LAMDA-PILOT has it: a softmax loss in place of the paper's sigmoids.

One copy of the ViT trains in every task, and the network as the task found it is the teacher for the old classes.
"""

from collections.abc import Sequence
from copy import deepcopy

from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models.families.rehearsal import RehearsalLearner, cross_entropy_all, grown_linear
from hcsoinn.models.recipes.icarl import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step, distillation


class Learner(RehearsalLearner):
    settings: Settings
    head: nn.Linear

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        self.vit = deepcopy(backbone)

    def grow(self, classes: range) -> None:
        super().grow(classes)
        self.head = grown_linear(self.backbone.width, classes.stop, self.head if classes.start else None)

    def fit(self, task: Task) -> Sequence[int]:
        network, known = nn.Sequential(self.vit, self.head), task.classes.start
        teacher = deepcopy(network).requires_grad_(False) if known else None

        def objective(batch: Batch) -> Step:
            logits = network(batch.images)
            if teacher is None:
                return cross_entropy_all(logits, batch)
            return cross_entropy_all(
                logits, batch, distillation(logits, teacher(batch.images)[:, :known], self.settings.T)
            )

        self.rehearse(task, network.parameters(), objective, self.settings.task_plan(task.index))
        return self.segments

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        return self.vit(batch.images)[:, None]

    def scores(self, features: Tensor) -> Tensor:
        return self.head(features[:, 0])
