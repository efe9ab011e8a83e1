"""DualPrompt (Wang et al., ECCV 2022), with LAMDA-PILOT's recipe.

The first blocks get a general prompt that every task trains. The next get an expert prompt, of which each task trains
its own, with a key that it pulls toward its images' frozen features. A test image takes the expert of its closest key.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from hcsoinn.backbone.dualprompt import ExpertPool, GeneralPrompt
from hcsoinn.backbone.vit import ViT
from hcsoinn.models import base
from hcsoinn.models.recipes.dualprompt import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step, classification, train


class Learner(base.Learner):
    settings: Settings

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        backbone.check_blocks("g_prompt_layer_idx, e_prompt_layer_idx", settings.prompted_blocks)
        self.general = GeneralPrompt(settings.g_prompt_layer_idx, settings.g_prompt_length, backbone.width)
        self.experts = ExpertPool(settings.e_prompt_layer_idx, settings.length, backbone.width)
        self.fc = settings.make_head(backbone.width, std=0.02, zero_bias=True)

    @property
    def own_slot(self) -> int | None:
        """The newest task's. Past `size` there is none: its images choose old slots, and retrain them."""
        return len(self.tasks) - 1 if len(self.tasks) <= (self.settings.size or len(self.tasks)) else None

    def grow(self, classes: range) -> None:
        self.fc.grow(len(classes))
        if self.own_slot is not None:
            self.experts.grow()

    def fit(self, task: Task) -> Sequence[int]:
        experts, slot = self.experts, self.own_slot
        slots = experts.parameters() if slot is None else (experts.prompts[slot], experts.keys[slot])
        parameters = [self.general.prompt, *slots, *self.fc.parameters()]
        plan = self.settings.plan(self.settings.tuned_epoch, self.settings.init_lr)
        train(self, task, parameters, partial(self.objective, task), plan)
        return self.segments  # the general prompt is in every image's feature

    def objective(self, task: Task, batch: Batch) -> Step:
        features, match = self.prompted(batch, self.own_slot)
        return classification(self.fc(features), batch, task, -self.settings.pull_constraint_coeff * match.mean())

    def prompted(self, batch: Batch, slot: int | None = None) -> tuple[Tensor, Tensor]:
        """Features [B, D], and how well each image matches its expert's key [B]."""
        hooks, match = self.experts(batch.frozen, slot, vote=self.settings.batchwise_prompt)
        return self.backbone(batch.images, self.general(batch.images.shape[0]) | hooks), match

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        return self.prompted(batch)[0][:, None]

    def scores(self, features: Tensor) -> Tensor:
        return self.fc(features[:, 0])

    @property
    def embed_batch_size(self) -> int | None:
        return self.settings.batch_size if self.settings.batchwise_prompt else None

    def caveats(self) -> list[str]:
        if self.own_slot is not None:
            return super().caveats()
        full = f"size: {self.settings.size} slots served {len(self.tasks)} tasks, so later tasks retrained old prompts"
        return [*super().caveats(), full]
