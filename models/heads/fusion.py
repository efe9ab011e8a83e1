"""The score fusion of the paper's Appendix F."""

from torch import Tensor

from hcsoinn.models.heads.base import Head


class FusionHead(Head):
    """a · softmax(S / T_hc) + b · softmax(FC / T_fc), where S is another head's dual-view score."""

    def __init__(self, topology: Head) -> None:
        super().__init__(topology.learner)
        self.topology = topology

    def scores(self, features: Tensor) -> Tensor:
        settings = self.learner.settings
        b = settings.hc_soinn_fc_fusion_b
        a = 1 - b if settings.hc_soinn_fc_fusion_a is None else settings.hc_soinn_fc_fusion_a
        topology = self.topology.scores(features) / settings.hc_soinn_hc_calib_temp
        own = self.learner.scores(features) / settings.hc_soinn_fc_calib_temp
        return a * topology.softmax(1) + b * own.softmax(1)

    def stored_images(self) -> set[int]:
        return self.topology.stored_images()
