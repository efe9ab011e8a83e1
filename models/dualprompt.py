"""DualPrompt (Wang et al., ECCV 2022), with LAMDA-PILOT's recipe.

The first blocks get a general prompt that every task trains. The next get an expert prompt, of which each task trains
its own, with a key that it pulls toward its images' frozen features. A test image takes the expert of its closest key.
"""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from hcsoinn.backbone.dualprompt import ExpertPool, GeneralPrompt
from hcsoinn.backbone.vit import ViT
from hcsoinn.models import base
from hcsoinn.models.linear_head import KACSettings, LinearHeadSettings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Optimizer, Step, classification, train


class Settings(LinearHeadSettings):
    tuned_epoch: NonNegativeInt = 5
    batch_size: PositiveInt = 24
    init_lr: PositiveFloat = 1e-3
    min_lr: NonNegativeFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.0
    optimizer: Optimizer = "adam"
    scheduler: str = "constant"
    kac_config: KACSettings = KACSettings(num_grids=12)

    g_prompt_layer_idx: list[NonNegativeInt] = Field([0, 1])
    g_prompt_length: PositiveInt = 5
    e_prompt_layer_idx: list[NonNegativeInt] = Field([2, 3, 4])
    length: PositiveInt = 5  # of an expert prompt
    pull_constraint_coeff: NonNegativeFloat = 0.1
    size: PositiveInt | None = None  # the most expert prompts there may be; by default each task gets one
    batchwise_prompt: bool = False

    inert: ClassVar = {"initializer", "global_pool", "predefined_key", "reinit_optimizer"}
    fixed: ClassVar = {
        "use_g_prompt": (True, "this switch (set g_prompt_layer_idx to [] instead)"),
        "use_e_prompt": (True, "this switch (set e_prompt_layer_idx to [] instead)"),
        "pull_constraint": (True, "this switch (set pull_constraint_coeff to 0 instead)"),
        "use_prefix_tune_for_g_prompt": (True, "prompts as input tokens"),
        "use_prefix_tune_for_e_prompt": (True, "prompts as input tokens"),
        "same_key_value": (False, "one prefix for both keys and values"),
        "prompt_pool": (True, "expert prompts without a pool"),
        "prompt_key": (True, "keys derived from the prompts"),
        "prompt_key_init": ("uniform", "other initial prompts and keys"),
        "top_k": (1, "several expert prompts for one image"),
        "use_prompt_mask": (True, "training without the task's own slot"),
        "shared_prompt_pool": (True, "expert prompts that start afresh"),
        "shared_prompt_key": (False, "keys that start from the last task's"),
        "get_original_backbone": (True, "other queries than the frozen ViT's feature"),
        "embedding_key": ("cls", "other queries than the frozen ViT's feature"),
        "head_type": ("token", "other features than the class token"),
        "freeze": (["blocks", "patch_embed", "cls_token", "norm", "pos_embed"], "DualPrompt on a ViT that trains"),
        "drop": (0, "dropout in the ViT"),
        "drop_path": (0, "dropout in the ViT"),
    }

    @property
    def prompted_blocks(self) -> list[int]:
        return self.g_prompt_layer_idx + self.e_prompt_layer_idx

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if len(set(self.prompted_blocks)) < len(self.prompted_blocks):
            raise ValueError("g_prompt_layer_idx, e_prompt_layer_idx: a block takes one prompt, but one is named twice")
        return self

    def caveats(self) -> list[str]:
        vote = "batchwise_prompt: each batch voted on its prompt, and test batches sorted by class give away the task"
        return super().caveats() + [vote] * self.batchwise_prompt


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
        return self.backbone(batch.images, self.general(len(batch.images)) | hooks), match

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        return self.prompted(batch)[0][:, None]

    def scores(self, features: Tensor) -> Tensor:
        return self.fc(features[:, 0])

    @property
    def embed_batch_size(self) -> int | None:
        return self.settings.batch_size if self.settings.batchwise_prompt else None

    def caveats(self) -> list[str]:
        full = f"size: {self.settings.size} slots served {len(self.tasks)} tasks, so later tasks retrained old prompts"
        return super().caveats() + [full] * (self.own_slot is None)
