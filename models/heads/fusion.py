"""The score fusion of the paper's Appendix F."""

from torch import Tensor

from hcsoinn.models.engine.source import FeatureSource, Queries
from hcsoinn.models.heads.base import Head, Shared
from hcsoinn.models.heads.settings import HeadSpec, fused_head


class FusionHead(Head):
    """a · softmax(S / T_hc) + b · softmax(FC / T_fc), where S is the score of an earlier head."""

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.other = shared.heads[fused_head(spec, list(shared.heads))]
        self.has_state = self.other.has_state

    def scores(self, queries: Queries) -> Tensor:
        settings = self.settings
        b = settings.hc_soinn_fc_fusion_b
        a = 1 - b if settings.hc_soinn_fc_fusion_a is None else settings.hc_soinn_fc_fusion_a
        other = self.other.scores(queries) / settings.hc_soinn_hc_calib_temp
        own = queries.own_scores(self.source.own_heads[0]) / settings.hc_soinn_fc_calib_temp
        return a * other.softmax(1) + b * own.softmax(1)

    def prepare_export(self) -> None:
        self.other.prepare_export()

    def stored_images(self) -> set[int]:
        return self.other.stored_images()
