"""The keys of DualPrompt."""

from typing import ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from hcsoinn.models.linear_head import KACSettings, LinearHeadSettings
from hcsoinn.models.plan import Optimizer
from hcsoinn.models.recipes.limits import (
    BatchSize,
    Blocks,
    Epochs,
    PoolSize,
    PromptLength,
)


class Settings(LinearHeadSettings):
    tuned_epoch: Epochs = 5
    batch_size: BatchSize = 24
    init_lr: PositiveFloat = 1e-3
    min_lr: NonNegativeFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.0
    optimizer: Optimizer = "adam"
    scheduler: str = "constant"
    kac_config: KACSettings = KACSettings(num_grids=12)

    g_prompt_layer_idx: Blocks = Field([0, 1])
    g_prompt_length: PromptLength = 5
    e_prompt_layer_idx: Blocks = Field([2, 3, 4])
    length: PromptLength = 5  # of an expert prompt
    pull_constraint_coeff: NonNegativeFloat = 0.1
    size: PoolSize | None = None  # the most expert prompts there may be; by default each task gets one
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
        return [*super().caveats(), vote] if self.batchwise_prompt else super().caveats()
