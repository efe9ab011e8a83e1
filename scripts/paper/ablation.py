"""Tables 5 and 8: what each part of the head, and fusion with FC, adds to one trained network."""

from pathlib import Path
from typing import Any

from .runs import BASELINES, STAR, Run
from .study import HeadTable, NodeTable

SOINN = str(Path(__file__).with_name("soinn.py"))
WEIGHTS = (0, 0.3, 0.5)


class Table5(NodeTable):
    """Table 5: the ablation of clustering, SOINN and STAR."""

    datasets, methods = ("cub",), ("coda_prompt",)
    # A vote needs one space for all classes.
    suited = tuple(name for name in BASELINES if name not in ("ease", "cllora"))
    record = "all"  # other nodes have other anchors

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, keys=STAR)]

    def rescored_heads(self, run: Run) -> list[Any]:
        """After the usual heads, each differs from the one before it, or from HC-SOINN, in one thing."""
        clusters = {"type": "HC-SOINN", "refine": False}
        few = clusters | {"k_init": 18}  # about as many nodes as refinement leaves
        star = few | {"type": "HC-SOINN+STAR"}
        return [
            *("FC", "NCM", "HC-SOINN", "HC-SOINN+STAR", "HC-SOINN-W", "HC-SOINN-W+STAR"),
            {"type": SOINN, "name": "Pure SOINN", "alpha": run.settings.hcsoinn_alpha},
            {"type": SOINN, "name": "Pure SOINN, by vote", "by_vote": True},
            clusters | {"name": "Pure HC"},
            few | {"name": "Pure HC, K_init = 18"},
            few | {"name": "Pure HC, K_init = 18, α = 0", "alpha": 0},
            star | {"name": "HC+STAR, K_init = 18"},
            star | {"name": "HC+STAR, K_init = 18, α = 0", "alpha": 0},
        ]


class Table8(HeadTable):
    """Table 8: the scores of HC-SOINN+STAR fused with those of FC, which has the weight w."""

    methods = ("dualprompt",)
    record = True

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, (*(f"w = {weight}" for weight in WEIGHTS), "FC"), STAR)]

    def rescored_heads(self, run: Run) -> list[Any]:
        return ["FC", "HC-SOINN+STAR", *({"type": "Fusion", "name": f"w = {w}", "a": None, "b": w} for w in WEIGHTS)]
