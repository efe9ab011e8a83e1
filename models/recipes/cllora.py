"""The keys of CL-LoRA."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from hcsoinn.models.recipes.limits import (
    BatchSize,
    Blocks,
    Epochs,
    Rank,
)
from hcsoinn.models.recipes.schedule import ScheduleSettings


class Settings(ScheduleSettings):
    init_epochs: Epochs = 30
    init_lr: PositiveFloat = 0.03
    batch_size: BatchSize = 64
    weight_decay: NonNegativeFloat = 1e-4
    ffn_num: Rank = 8  # the rank
    msa: list[Annotated[int, Field(ge=0, le=1)]] = Field([1, 0, 1], max_length=3)  # whether q, k and v have a LoRA
    general_pos: Blocks = Field([0, 1, 2, 3, 4, 5])  # the blocks of the shared LoRA
    specific_pos: Blocks = Field([6, 7, 8, 9, 10, 11])
    use_distillation: bool = True
    use_block_weight: bool = True

    renamed: ClassVar = {"specfic_pos": "specific_pos"}
    inert: ClassVar = {
        *("alpha", "beta", "recalc_sim", "use_old_data", "use_diagonal", "adapter_num"),
        *("vpt_type", "prompt_token_num"),
    }
    fixed: ClassVar = {
        "msa_adapt": (True, "a CL-LoRA outside the attention"),
        "use_reweight": (True, "one cosine over all of CL-LoRA's branches"),
        "use_init_ptm": (False, "a frozen branch in CL-LoRA"),
        "moni_adam": (False, "the imitation of APER (use aper_adapter)"),
        "hcsoinn_feature_mode": ("diagonal", "nodes over all of CL-LoRA's branches"),
    }

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if len(self.msa) != 3 or not any(self.msa):
            raise ValueError(f"msa: expected a flag for each of q, k and v, with at least one 1, got {self.msa}")
        if self.general_pos != list(range(len(self.general_pos))):
            raise ValueError(f"general_pos: the shared blocks must be the first ones, in order, got {self.general_pos}")
        blocks = self.general_pos + self.specific_pos
        if not blocks or len(set(blocks)) < len(blocks):
            raise ValueError("specific_pos: with general_pos it must name at least one block, and none twice")
        return self
