"""The keys of APER with fine-tuning."""

from pydantic import NonNegativeFloat

from hcsoinn.models.recipes.aper import AperSettings
from hcsoinn.models.recipes.limits import BatchSize, Epochs


class Settings(AperSettings):
    tuned_epoch: Epochs = 6
    batch_size: BatchSize = 128
    weight_decay: NonNegativeFloat = 0.05
