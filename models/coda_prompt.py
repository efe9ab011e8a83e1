"""CODA-Prompt (Smith et al., CVPR 2023), with LAMDA-PILOT's recipe.

The frozen ViT's feature is a query that mixes prompt components into a prefix for each of the first five blocks.
Each task adds components and trains only those, with a linear head.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from hcsoinn.backbone.coda import ComponentPool, OrthogonalRows
from hcsoinn.backbone.vit import Hook, ViT
from hcsoinn.models import base
from hcsoinn.models.recipes.coda_prompt import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step, classification, train
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError

PROMPTED_BLOCKS = 5


class Learner(base.Learner):
    settings: Settings

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        pool_size, length, self.penalty_weight = settings.prompt_param
        if pool_size < n_tasks:
            raise UserError(f"prompt_param: {pool_size} components are too few for {n_tasks} tasks")
        self.components_per_task = pool_size // n_tasks  # also of any task past the planned ones: the pool grows
        self.pools = nn.ModuleList(ComponentPool(backbone.width, length) for _ in range(PROMPTED_BLOCKS))
        self.matrices = [module for module in self.pools.modules() if isinstance(module, OrthogonalRows)]
        self.fc = settings.make_head(backbone.width)

    def grow(self, classes: range) -> None:
        self.fc.grow(len(classes))
        for matrix in self.matrices:
            matrix.grow(self.components_per_task)

    def fit(self, task: Task) -> Sequence[int]:
        def objective(batch: Batch) -> Step:
            penalty = self.penalty_weight and self.penalty_weight * sum(matrix.penalty() for matrix in self.matrices)
            return classification(self.scores(self.embed(batch, self.segments)), batch, task, penalty)

        newest = [matrix.parts[-1] for matrix in self.matrices]
        plan = self.settings.plan(self.settings.tuned_epoch, self.settings.init_lr)
        train(self, task, [*newest, *self.fc.parameters()], objective, replace(plan, drop_last=True))
        return self.segments  # the new components join every image's prompt

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        hooks = {block: Hook(prefix=pool(batch.frozen)) for block, pool in enumerate(self.pools)}
        return self.backbone(batch.images, hooks)[:, None]

    def scores(self, features: Tensor) -> Tensor:
        return self.fc(features[:, 0])

    def pilot_preprocessing(self) -> Preprocessing:
        own = Preprocessing(min_area=0.08, interpolation="bilinear")
        cifar = dict.fromkeys(("cifar224", "cifar100", "cifar10"), replace(own, crop_fraction=1.0))
        return (cifar | {"imagenetr": own}).get(self.settings.dataset, Preprocessing())
