"""FOSTER (Wang et al., ECCV 2022), with LAMDA-PILOT's recipe.

A task boosts the frozen old ViT with a new one, and then distils the pair into one student, which the next task
starts from. As in PILOT, `FC` and `NME` score the pair. `FC-student`, NCM and HC-SOINN score the student.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models.families.rehearsal import RehearsalLearner, cross_entropy_all, grown_linear
from hcsoinn.models.recipes.foster import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step, distillation

OLD, NEW, STUDENT = range(3)  # the segments. In the first task there is one ViT, and they are all its feature


class Learner(RehearsalLearner):
    settings: Settings
    student_head: nn.Linear

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        self.student = deepcopy(backbone)

    def grow(self, classes: range) -> None:
        super().grow(classes)
        width, old_head = self.backbone.width, self.student_head if classes.start else None
        self.student_head = grown_linear(width, classes.stop, old_head)
        if classes.start:
            self.old, self.new = deepcopy(self.student), deepcopy(self.student)
            self.head = grown_linear(2 * width, classes.stop, old_head)

    def fit(self, task: Task) -> Sequence[int]:
        settings, student = self.settings, nn.Sequential(self.student, self.student_head)
        if task.index == 0:
            plan = settings.first_plan(settings.init_epochs)
            self.rehearse(
                task, student.parameters(), lambda batch: cross_entropy_all(student(batch.images), batch), plan
            )
            return self.segments

        counts = torch.cat([self.memory.labels, task.labels]).bincount()
        self._boost(task, class_weights(counts, settings.beta1))
        if settings.is_teacher_wa:
            align_weights(self.head, task.classes, settings.wa_value)
        self._compress(task, student, class_weights(counts, settings.beta2))
        if settings.is_student_wa:
            align_weights(self.student_head, task.classes, settings.wa_value)
        return self.segments

    def _boost(self, task: Task, weights: Tensor) -> None:
        settings, known, width = self.settings, task.classes.start, self.backbone.width
        new_head = grown_linear(width, task.classes.stop).to(weights.device)
        free = torch.ones_like(self.head.weight)
        free[known:, :width] = settings.oofc == "ft"
        self.head.weight.data *= free

        def objective(batch: Batch) -> Step:
            features = self.embed(batch, [OLD, NEW])
            logits = F.linear(features.flatten(1), free * self.head.weight, self.head.bias)
            old_logits = self.student_head(features[:, OLD])[:, :known]  # until compression, these rows are the old
            kept = distillation(logits, old_logits, settings.T)
            enhanced = F.cross_entropy(new_head(features[:, NEW]), batch.labels)
            return cross_entropy_all(logits / weights, batch, enhanced + settings.lambda_okd * kept)

        trained = nn.ModuleList([self.new, self.head, new_head])
        self.rehearse(task, trained.parameters(), objective, settings.plan(settings.boosting_epochs, settings.lr))

    def _compress(self, task: Task, student: nn.Module, weights: Tensor) -> None:
        settings = self.settings

        def objective(batch: Batch) -> Step:
            # Adding T log w to the teacher's logits multiplies its softened probabilities by w.
            teacher = self.scores(self.embed(batch, [OLD, NEW])) + settings.T * weights.log()
            logits = student(batch.images)
            return Step(distillation(logits, teacher, settings.T), logits.argmax(1) == batch.labels)

        plan = replace(settings.plan(settings.compression_epochs, settings.lr), weight_decay=0.0)
        self.rehearse(task, student.parameters(), objective, plan)

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        if len(self.tasks) == 1:
            return self.student(batch.images)[:, None].expand(-1, len(segments), -1)
        vits = self.old, self.new, self.student
        return torch.stack([vits[segment](batch.images) for segment in segments], dim=1)

    def scores(self, features: Tensor) -> Tensor:
        if len(self.tasks) == 1:
            return self._student_scores(features)
        return self.head(features[:, :STUDENT].flatten(1))

    def _student_scores(self, features: Tensor) -> Tensor:
        return self.student_head(features[:, STUDENT])

    def other_classifiers(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return super().other_classifiers() | {"FC-student": self._student_scores}

    @property
    def own_segments(self) -> range:
        return range(STUDENT)

    def space(self, task: int) -> range:
        return range(STUDENT, STUDENT + 1)


def class_weights(counts: Tensor, beta: float) -> Tensor:
    """The inverse of each class's effective number of images (Cui et al., CVPR 2019), scaled to a mean of 1."""
    inverse = (1 - beta) / (1 - beta**counts)
    present = counts > 0  # a saved model may have forgotten a class
    return torch.where(present, inverse / inverse[present].mean(), 1)


def align_weights(head: nn.Linear, classes: range, value: float) -> None:
    """Give the new classes' rows the old rows' mean norm, times value^(old classes / new classes)."""
    old, new = head.weight.data.split([classes.start, len(classes)])
    new *= old.norm(dim=1).mean() / new.norm(dim=1).mean() * value ** (classes.start / len(classes))
