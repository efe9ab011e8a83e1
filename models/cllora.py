"""CL-LoRA (He, Duan and Zhu, CVPR 2025), with its published recipe.

The first blocks have one shared LoRA, which every task trains and distillation holds back. In the others each task
has a LoRA of its own. Segment i is the feature through task i's, and describes that task's classes.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import cast

import torch
from torch import Tensor, nn

from hcsoinn.backbone.lora import LoRASet
from hcsoinn.backbone.vit import ViT
from hcsoinn.models import base
from hcsoinn.models.recipes.cllora import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step, classification, distillation, gradients, throwaway_head, train
from hcsoinn.utils.classifiers.ncm import NCM, cosines
from hcsoinn.utils.errors import UserError

DISTILLATION_WEIGHT = 5.0
TEMPERATURE = 2.0
ORTHOGONALITY_WEIGHT = 1e-4


def reassignment(up: Tensor) -> Tensor:
    """The teacher's A [P, D, r] → a factor [P, D, 1] on each row's gradient: its norm over the mean norm."""
    norms = up.detach().norm(dim=2, keepdim=True)
    return (norms / norms.mean(1, keepdim=True)).nan_to_num(1.0)  # 0 / 0 if A has never trained


def overlap(block_weights: Sequence[Tensor]) -> Tensor:
    """The mean |cos| between the last task's block weights and each earlier task's."""
    rows = torch.stack(list(block_weights)).flatten(1)
    return cosines(rows[-1:], rows[:-1]).abs().mean()


class Learner(base.Learner):
    settings: Settings

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        for key in ("general_pos", "specific_pos"):
            backbone.check_blocks(key, getattr(settings, key))
        if settings.ffn_num > backbone.width:
            raise UserError(f"ffn_num: the rank cannot exceed the backbone's width, {backbone.width}")
        self.fork = len(settings.general_pos)  # the block at which the branches part
        self.shared = self._make_loras(settings.general_pos, weighted=False)
        self.specific = nn.ModuleList()
        self.prototypes = NCM()

    def grow(self, classes: range) -> None:
        self.specific.append(self._make_loras(self.settings.specific_pos, self.settings.use_block_weight))

    def fit(self, task: Task) -> Sequence[int]:
        vit, ups = self.backbone, self.shared.ups()  # the shared B never trains
        head = throwaway_head(self, task)
        block_weights = [cast(Tensor, own.block_weights) for own in self.specific if self.settings.use_block_weight]
        distils = self.settings.use_distillation and task.index > 0 and self.fork > 0
        teacher = deepcopy(self.shared)
        factors = {up: reassignment(up) for up in ups}

        def objective(batch: Batch) -> Step:
            tokens = vit.tokens(batch.images)
            trunk = vit.blocks(tokens, self.shared.hooks(), stop=self.fork)
            penalty = ORTHOGONALITY_WEIGHT * overlap(block_weights) if len(block_weights) > 1 else 0.0
            step = classification(head(self._branch(trunk, task.index)), batch, task, penalty)
            if not distils:
                return step
            with torch.no_grad():
                remembered = vit.feature(vit.blocks(tokens, teacher.hooks(), stop=self.fork, class_only=True))
            early_exit = head(vit.feature(trunk))
            loss = DISTILLATION_WEIGHT * distillation(early_exit, head(remembered), TEMPERATURE)
            first = gradients(loss, [*ups, *head.parameters()], retain_graph=True)
            return Step(step.loss, step.correct, first | {up: factors[up] * first[up] for up in ups})

        plan = self.settings.task_plan(task.index)
        train(self, task, [*ups, *self.specific[-1].parameters(), *head.parameters()], objective, plan)
        return range(task.index) if ups and plan.rates else []  # the shared LoRA feeds every branch

    def remember(self, task: Task) -> None:
        self.prototypes.partial_fit(task.features([task.index])[:, 0], task.labels)

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        trunk = self.backbone.blocks(self.backbone.tokens(batch.images), self.shared.hooks(), stop=self.fork)
        return torch.stack([self._branch(trunk, task) for task in segments], dim=1)

    def scores(self, features: Tensor) -> Tensor:
        means = self.prototypes.means.split([len(classes) for classes in self.tasks])
        return torch.cat([cosines(features[:, task], own) for task, own in enumerate(means)], dim=1)

    def space(self, task: int) -> range:
        return range(task, task + 1)

    def _branch(self, trunk: Tensor, task: int) -> Tensor:
        hooks = cast(LoRASet, self.specific[task]).hooks()
        return self.backbone.feature(self.backbone.blocks(trunk, hooks, start=self.fork, class_only=True))

    def _make_loras(self, blocks: Sequence[int], weighted: bool) -> LoRASet:
        return LoRASet(blocks, self.backbone.width, self.settings.ffn_num, self.settings.msa, weighted)
