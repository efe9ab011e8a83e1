"""The keys of SimpleCIL."""

from typing import ClassVar

from hcsoinn.models.engine import settings


class Settings(settings.Settings):
    needs_vit: ClassVar = False
    inert: ClassVar = {
        *("tuned_epoch", "batch_size", "init_lr", "min_lr", "weight_decay", "optimizer"),
        *("vpt_type", "prompt_token_num"),
    }
