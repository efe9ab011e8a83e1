"""EASE (Zhou et al., CVPR 2024), with LAMDA-PILOT's recipe.

Each task trains an adapter set of its own, whose feature is a new subspace (a segment). Old classes get a synthetic
prototype there, and a class's score is a weighted sum of its cosines in all subspaces.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.backbone.adapter_set import AdapterSet, adapted_features
from hcsoinn.backbone.vit import ViT
from hcsoinn.models import base
from hcsoinn.models.heads.subspaces import Subspaces
from hcsoinn.models.recipes.ease import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import train_tuner
from hcsoinn.utils.classifiers.ncm import NCM, cosines


class Learner(base.Learner):
    settings: Settings
    prototypes: Tensor  # P[class, subspace, D]
    counts: Tensor  # the images behind each class's real prototypes

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        self.offset = int(settings.use_init_ptm)  # task i's subspace is segment i + offset
        self.sets = nn.ModuleList()
        self.register_buffer("prototypes", torch.zeros(0, self.offset, backbone.width))
        self.register_buffer("counts", torch.zeros(0, dtype=torch.long))

    def grow(self, classes: range) -> None:
        self.sets.append(AdapterSet(self.backbone, self.settings.ffn_num))
        self.prototypes = F.pad(self.prototypes, (0, 0, 0, 1, 0, len(classes)))
        self.counts = F.pad(self.counts, (0, len(classes)))

    def fit(self, task: Task) -> Sequence[int]:
        train_tuner(self, task, self.sets[-1], self.settings.task_plan(task.index))
        return []

    def remember(self, task: Task) -> None:
        """The images may also be more of an earlier task's."""
        space, fresh = self.space(task.index), NCM()
        fresh.partial_fit(task.features(space).flatten(1), task.labels)
        self.counts[fresh.classes] += fresh.counts
        real, share = self.prototypes[:, space.start : space.stop], fresh.counts / self.counts[fresh.classes]
        real[fresh.classes] = real[fresh.classes].lerp(fresh.means.unflatten(1, (len(space), -1)), share[:, None, None])
        for earlier, later in combinations(range(len(self.tasks)), 2):
            self._synthesise(earlier, later)

    def forget(self, labels: Tensor) -> None:
        """Undo `remember` for these classes, when a saved model is corrected."""
        self.prototypes[labels], self.counts[labels] = 0, 0

    def _synthesise(self, i: int, j: int) -> None:
        """P[c, j] = Σ_d softmax_d(cos(P[c, i], P[d, i])) P[d, j], for c of task i, and donors d from task j on."""
        old = self.prototypes[self.tasks[i].start : self.tasks[i].stop]
        donors = self.prototypes[self.tasks[j].start : None if self.settings.recalc_sim else self.tasks[j].stop]
        i, j = i + self.offset, j + self.offset
        old[:, j] = cosines(old[:, i], donors[:, i]).softmax(1) @ donors[:, j]

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        sets = (cast(AdapterSet, self.sets[s - self.offset]) if s >= self.offset else None for s in segments)
        return adapted_features(self.backbone, batch.images, sets)

    def scores(self, features: Tensor) -> Tensor:
        return self.subspaces().class_scores(features)

    def subspaces(self) -> Subspaces:
        weights = torch.cat([self._weights(task).expand(len(own), -1) for task, own in enumerate(self.tasks)])
        return Subspaces(self.prototypes, weights, self.settings.use_reweight)

    def space(self, task: int) -> range:
        return range(self.offset + task + 1)

    @property
    def drifts(self) -> bool:
        return False

    def _weights(self, task: int) -> Tensor:
        """w(c, j) for the classes of a task, [subspaces]."""
        settings, tasks = self.settings, range(len(self.tasks))
        frozen, other = (settings.beta, settings.alpha / max(tasks[-1], 1)) if settings.use_reweight else (1, 1)
        adapted = [1 if j == task else 0 if settings.use_diagonal else other for j in tasks]
        return self.prototypes.new_tensor([frozen] * self.offset + adapted)
