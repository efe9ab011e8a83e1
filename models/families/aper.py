"""What the variants of APER share (Zhou et al., IJCV 2024), with LAMDA-PILOT's recipe.

The first task tunes the ViT, and nothing trains after it. A feature is the frozen ViT's beside the tuned one's, and
a class's score is one cosine between that pair and the class's mean.
"""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models import base
from hcsoinn.models.recipes.aper import AperSettings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import train_tuner
from hcsoinn.utils.classifiers.ncm import NCM

FROZEN, TUNED = range(2)  # the segments


class AperLearner(base.Learner):
    settings: AperSettings

    def __init__(self, settings: AperSettings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        self.tuner = self.make_tuner()
        self.prototypes = NCM()

    @abstractmethod
    def make_tuner(self) -> nn.Module:
        """All that the first task trains. Called with the frozen ViT and images, it gives their features [B, D]."""

    def fit(self, task: Task) -> Sequence[int]:
        if task.index > 0:
            return []
        train_tuner(self, task, self.tuner, self.settings.plan(self.settings.tuned_epoch, self.settings.init_lr))
        return [TUNED]

    def remember(self, task: Task) -> None:
        self.prototypes.partial_fit(task.features(self.segments).flatten(1), task.labels)

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        halves = [batch.frozen if half == FROZEN else self.tuner(self.backbone, batch.images) for half in segments]
        return torch.stack(halves, dim=1)

    def scores(self, features: Tensor) -> Tensor:
        return self.prototypes.class_scores(features.flatten(1))

    def space(self, task: int) -> range:
        return range(2)

    @property
    def drifts(self) -> bool:
        return False
