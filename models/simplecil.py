"""SimpleCIL (Zhou et al., IJCV 2024): the frozen backbone and class means. Nothing trains."""

from collections.abc import Sequence

from torch import Tensor

from hcsoinn.backbone.vit import ViT
from hcsoinn.models import base
from hcsoinn.models.recipes.simplecil import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.utils.classifiers.ncm import NCM


class Learner(base.Learner):
    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        self.prototypes = NCM()

    def fit(self, task: Task) -> Sequence[int]:
        return []

    def remember(self, task: Task) -> None:
        self.prototypes.partial_fit(task.features(self.segments).flatten(1), task.labels)

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        return batch.frozen[:, None]

    def scores(self, features: Tensor) -> Tensor:
        return self.prototypes.class_scores(features.flatten(1))

    @property
    def drifts(self) -> bool:
        return False
