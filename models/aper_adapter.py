"""APER with an adapter in each block: the variant that the HC-SOINN paper calls APER."""

from collections.abc import Sequence

from torch import Tensor, nn

from hcsoinn.backbone.adapter_set import AdapterSet, adapted_features
from hcsoinn.models.families.aper import TUNED, AperLearner
from hcsoinn.models.recipes.aper_adapter import Settings
from hcsoinn.models.task import Batch


class Learner(AperLearner):
    settings: Settings
    tuner: AdapterSet

    def make_tuner(self) -> nn.Module:
        return AdapterSet(self.backbone, self.settings.ffn_num)

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        """Both halves from one pass through block 0."""
        sets = (self.tuner if half == TUNED else None for half in segments)
        return adapted_features(self.backbone, batch.images, sets)
