"""The keys of EASE."""

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from hcsoinn.models.recipes.limits import (
    Rank,
)
from hcsoinn.models.recipes.schedule import ScheduleSettings


class Settings(ScheduleSettings):
    init_lr: PositiveFloat = 0.025
    ffn_num: Rank = 64  # the adapters' bottleneck
    alpha: NonNegativeFloat = 0.1  # the weight of all other tasks' subspaces together; a class's own has 1
    recalc_sim: bool = True  # later tasks' classes join a subspace's donors; if not, its own task's are all
    use_reweight: bool = True  # if not, one cosine over all subspaces
    use_diagonal: bool = False  # leave other tasks' subspaces out
    use_init_ptm: bool = False  # the frozen feature is a subspace too, the first
    beta: NonNegativeFloat = 0.0  # its weight

    inert: ClassVar = {"adapter_num", "vpt_type", "prompt_token_num"}
    fixed: ClassVar = {
        "use_old_data": (False, "the oracle that reads old classes' training images"),
        "moni_adam": (False, "the imitation of APER (use aper_adapter)"),
    }
