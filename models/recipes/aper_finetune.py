"""The keys of APER with fine-tuning."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from hcsoinn.models.recipes.aper import AperSettings


class Settings(AperSettings):
    tuned_epoch: NonNegativeInt = 6
    batch_size: PositiveInt = 128
    weight_decay: NonNegativeFloat = 0.05
