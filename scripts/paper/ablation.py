"""Tables 5 and 8: what each part of the head, and fusion with FC, adds to one trained network."""

from typing import Any

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.heads.fusion import FusionHead

from .runs import BASELINES, PAPER_HEADS, STAR, Run
from .soinn import SoinnHead, VotingHead
from .study import HeadTable, NodeTable
from .variants import Variants, resettled

WEIGHTS = (0, 0.3, 0.5)


class Ablation(Callback):
    """Each added head differs from the one before it, or from HC-SOINN, in one thing."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        variant = Variants(self.learner)
        unrefined: dict[str, Any] = {"hcsoinn_use_soinn_refinement": False}
        # About as many nodes as refinement leaves.
        matched: dict[str, Any] = unrefined | {"hcsoinn_max_proto_per_class": 18}
        published: dict[str, Any] = matched | {"hcsoinn_alpha": 0.0}
        pipeline.heads |= {
            "Pure SOINN": SoinnHead(self.learner),
            "Pure SOINN, by vote": VotingHead(self.learner),
            "Pure HC": variant(**unrefined),
            "Pure HC, K_init = 18": variant(**matched),
            "Pure HC, K_init = 18, α = 0": variant(**published),
            "HC+STAR, K_init = 18": variant(star=True, **matched),
            "HC+STAR, K_init = 18, α = 0": variant(star=True, **published),
        }


class Table5(NodeTable):
    """Table 5: the ablation of clustering, SOINN and STAR."""

    datasets, methods = ("cub",), ("coda_prompt",)
    suited = tuple(
        name for name in BASELINES if name not in ("ease", "cllora")
    )  # a vote needs one space for all classes
    watcher = Ablation

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, keys=STAR)]


class Fusion(Callback):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        for weight in WEIGHTS:
            head = pipeline.heads[f"w = {weight}"] = FusionHead(pipeline.heads["HC-SOINN+STAR"])
            head.learner = resettled(self.learner, hc_soinn_fc_fusion_b=weight, hc_soinn_fc_fusion_a=None)


class Table8(HeadTable):
    """Table 8: the scores of HC-SOINN+STAR fused with those of FC, which has the weight w."""

    methods = ("dualprompt",)
    watcher = Fusion

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, (*(f"w = {weight}" for weight in WEIGHTS), "FC"), STAR | PAPER_HEADS)]
