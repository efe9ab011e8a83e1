"""Every head by name, with its options. A head's code is imported only when the head is made."""

from collections.abc import Mapping
from typing import NamedTuple


class HeadType(NamedTuple):
    home: str  # its module in this folder, and its class
    options: Mapping[str, str] = {}  # what an item of `heads` may set, and the config key that gives its default
    free_options: tuple[str, ...] = ()  # options with no config key


NODES = {
    "k_init": "hcsoinn_max_proto_per_class",
    "linkage": "hcsoinn_linkage",
    "refine": "hcsoinn_use_soinn_refinement",
    "refinement": "hcsoinn_refinement",
    "age_max": "hcsoinn_soinn_ad",
    "passes": "hcsoinn_soinn_max_iter",
    "prune_degree": "hcsoinn_soinn_max_degree_for_removal",
}
PAPER = NODES | {"alpha": "hcsoinn_alpha", "late_nodes": "hcsoinn_late_nodes"}
WHITENED = NODES | {"alpha": "hcsoinn_w_alpha", "features": "hcsoinn_w_features"}
FUSION = {
    "a": "hc_soinn_fc_fusion_a",
    "b": "hc_soinn_fc_fusion_b",
    "temperature": "hc_soinn_hc_calib_temp",
    "fc_temperature": "hc_soinn_fc_calib_temp",
}
NEIGHBOURS = {"k": "knn_k", "metric": "knn_metric", "use_all": "knn_use_all"}

OWN = HeadType("base.OwnHead", free_options=("of",))  # a classifier of the method's own
FILE = HeadType("user.UserHead")
HEADS = {
    **dict.fromkeys(("FC", "KAC", "NME", "FC-student"), OWN),
    "NCM": HeadType("base.MeanHead"),
    "HC-SOINN": HeadType("plugin.TopologyHead", PAPER),
    "HC-SOINN+STAR": HeadType("plugin.AlignedHead", PAPER | {"lam": "star_lambda"}),
    "HC-SOINN-W": HeadType("whitened.WhitenedHead", WHITENED),
    "HC-SOINN-W+STAR": HeadType("whitened.AnchoredHead", WHITENED | {"anchors_per_class": "star_anchors_per_class"}),
    "Fusion": HeadType("fusion.FusionHead", FUSION, free_options=("of",)),
    "KNN": HeadType("rivals.NeighbourHead", NEIGHBOURS),
    "KNN-upperbound": HeadType("rivals.UpperBoundHead", NEIGHBOURS),
    "RanPAC": HeadType("rivals.RanPACHead"),
    "SLDA": HeadType("rivals.SLDAHead"),
    "FeCAM": HeadType("rivals.FeCAMHead"),
}
