"""What iCaRL, DER, FOSTER and MEMO share, with LAMDA-PILOT's recipe.

They train copies of the ViT on a task's images and the memory's together, with a cross-entropy over all classes.
Beside its linear layer each has the NME classifier: the nearest mean of a class's stored images.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models import base
from hcsoinn.models.families.memory import Memory
from hcsoinn.models.plan import Plan
from hcsoinn.models.recipes.rehearsal import RehearsalSettings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step, train
from hcsoinn.utils.classifiers.ncm import NCM


class RehearsalLearner(base.Learner):
    settings: RehearsalSettings

    def __init__(self, settings: RehearsalSettings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        self.memory = Memory()
        self.exemplar_means = NCM()

    @property
    def own_segments(self) -> range:
        """Those that make φ, the feature of herding and of NME."""
        return self.segments

    def grow(self, classes: range) -> None:
        self.quota = self.settings.quota(classes.stop)

    def rehearse(
        self, task: Task, parameters: Iterable[nn.Parameter], objective: Callable[[Batch], Step], plan: Plan
    ) -> None:
        """Train on the task's images and the memory's, shuffled together."""
        ids = np.concatenate([task.ids, self.memory.ids.numpy(force=True)])
        train(self, replace(task, ids=ids), parameters, objective, plan)

    def remember(self, task: Task) -> None:
        """Later images of a known class compete with those that it has stored."""
        memory, segments = self.memory, self.own_segments
        rivals = torch.isin(memory.labels, task.labels)
        ids = torch.cat([memory.ids[rivals], memory.ids.new_tensor(task.ids)])
        features = task.embed(ids.numpy(force=True), segments).flatten(1)
        memory.choose(ids, torch.cat([memory.labels[rivals], task.labels]), features, self.quota)

        self.exemplar_means = NCM()
        features = task.embed(memory.ids.numpy(force=True), segments).flatten(1)
        self.exemplar_means.partial_fit(F.normalize(features, dim=1), memory.labels)

    def stored_images(self) -> set[int]:
        return set(self.memory.ids.tolist())

    def other_classifiers(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return {"NME": lambda features: self.exemplar_means.class_scores(features[:, self.own_segments].flatten(1))}


def grown_linear(width: int, n_classes: int, old: nn.Linear | None = None) -> nn.Linear:
    """A fresh layer, uniform in ±√(3 / width) with zero biases, that has `old` as its top left block."""
    layer = nn.Linear(width, n_classes)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    nn.init.zeros_(layer.bias)
    if old is not None:
        layer.weight.data[: old.out_features, : old.in_features] = old.weight.data
        layer.bias.data[: old.out_features] = old.bias.data
    return layer


def cross_entropy_all(logits: Tensor, batch: Batch, penalty: Tensor | float = 0.0) -> Step:
    """Cross-entropy among all classes so far."""
    return Step(F.cross_entropy(logits, batch.labels) + penalty, logits.argmax(1) == batch.labels)
