"""The heads that a config asks for, under the names that they have in the results."""

from hcsoinn.models.base import Learner
from hcsoinn.models.heads.base import FeatureHead, Head, OwnHead, RivalHead
from hcsoinn.models.heads.fusion import FusionHead
from hcsoinn.models.heads.neighbours import NeighbourHead, UpperBoundHead
from hcsoinn.models.heads.plugin import AlignedHead, NodeCache, TopologyHead
from hcsoinn.models.heads.whitened import WhitenedHead
from hcsoinn.utils.classifiers.base import IncrementalClassifier
from hcsoinn.utils.classifiers.fecam import FeCAM
from hcsoinn.utils.classifiers.ncm import NCM
from hcsoinn.utils.classifiers.ranpac import RanPAC
from hcsoinn.utils.classifiers.slda import SLDA

RIVALS: dict[str, type[IncrementalClassifier]] = {"RanPAC": RanPAC, "SLDA": SLDA, "FeCAM": FeCAM}


def make_heads(learner: Learner) -> dict[str, Head]:
    settings = learner.settings
    heads: dict[str, Head] = {}
    if settings.own_head:
        own = {settings.own_head: learner.scores} | learner.other_classifiers()
        heads |= {name: OwnHead(learner, classifier) for name, classifier in own.items()}
    if settings.use_ncm:
        heads["NCM"] = FeatureHead(learner, NCM)
    if settings.use_hc_soinn:
        heads |= _topology_heads(learner)
    if settings.use_knn:
        heads["KNN"] = NeighbourHead(learner)
    if settings.knn_upperbound:
        heads["KNN-upperbound"] = UpperBoundHead(learner)
    return heads | {name: RivalHead(learner, RIVALS[name]()) for name in settings.rivals}


def _topology_heads(learner: Learner) -> dict[str, Head]:
    settings, builder = learner.settings, NodeCache(learner.settings)
    heads: dict[str, Head] = {}
    if settings.use_paper_head:
        heads["HC-SOINN"] = TopologyHead(learner, builder)
        if settings.use_feature_alignment:
            heads["HC-SOINN+STAR"] = AlignedHead(learner, builder)
    if settings.use_hc_soinn_fc_fusion:
        heads["Fusion"] = FusionHead(heads.get("HC-SOINN+STAR", heads["HC-SOINN"]))
    if settings.use_whitening:
        heads["HC-SOINN-W"] = WhitenedHead(learner, builder)
        if settings.use_feature_alignment:
            heads["HC-SOINN-W+STAR"] = WhitenedHead(learner, builder, settings.star_anchors_per_class)
    return heads
