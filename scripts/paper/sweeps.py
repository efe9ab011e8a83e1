"""Figures 4 and 5: accuracy as each setting of the head changes, on one trained network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.utils.report.plots import draw_mean, panels

from .runs import PAPER_HEADS, Run
from .study import NodeTable
from .variants import Variants


class Sweep(NamedTuple):
    symbol: str
    key: str
    values: tuple[float, ...]
    star: bool = False

    def heads(self) -> dict[str, Any]:
        return {f"{self.symbol} = {value:g}": value for value in self.values}


SWEEPS = (
    Sweep("α", "hcsoinn_alpha", (0.0, 0.2, 0.4, 0.5, 0.6, 0.8, 1.0)),
    Sweep("K_init", "hcsoinn_max_proto_per_class", (20, 40, 60, 80, 100, 500)),
    Sweep("age_max", "hcsoinn_soinn_ad", (1, 3, 5, 10, 20, 30)),
    Sweep("passes", "hcsoinn_soinn_max_iter", (0, 1, 2, 3, 4, 5)),
    Sweep("λ", "star_lambda", (0.9, 0.95, 0.99, 0.999, 1.0), star=True),
)


class Sweeps(Callback):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        variant = Variants(self.learner)
        for sweep in SWEEPS:
            if self.learner.settings.use_feature_alignment or not sweep.star:
                pipeline.heads |= {name: variant(sweep.star, **{sweep.key: x}) for name, x in sweep.heads().items()}


class Figure4(NodeTable):
    """Figure 4: sensitivity to α, K_init, age_max, the passes of refinement and λ."""

    datasets: Sequence[str] = ("cifar",)
    methods: Sequence[str] = ("coda_prompt",)
    watcher = Sweeps

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, keys=PAPER_HEADS)]

    def picture(self, runs: Sequence[Run]) -> Figure:
        """A row for each run, on one scale, so that a flat curve looks flat."""
        figure, grid = panels(len(runs) * len(SWEEPS), len(SWEEPS), (2.9, 3.2), sharey="row")
        for row, run in enumerate(runs):
            own = grid[row * len(SWEEPS) :]
            for axes, sweep in zip(own, SWEEPS, strict=False):
                if not sweep.heads().keys() <= run.seeds[0].heads.keys():
                    axes.set_axis_off()
                    continue
                for figure_name, marker in (("average", "o"), ("last", "s")):
                    by_seed = [[seed.heads[name][figure_name] for name in sweep.heads()] for seed in run.seeds]
                    draw_mean(axes, range(len(sweep.values)), by_seed, marker=marker, label=figure_name.capitalize())
                if (default := getattr(run.settings, sweep.key)) in sweep.values:
                    axes.axvline(sweep.values.index(default), color="grey", linestyle=":", label="The run's value")
                axes.set_xticks(range(len(sweep.values)), [f"{value:g}" for value in sweep.values])
                axes.set_xlabel(f"{sweep.symbol}{', with STAR' * sweep.star}")
            own[0].set_ylabel("Top-1 accuracy (%)")
            own[len(SWEEPS) // 2].set_title(run.caption, parse_math=False)
        figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        return figure


class Figure5(Figure4):
    """Figure 5: the sweeps of Figure 4 on ImageNet-R. λ needs a method whose features drift."""

    datasets, methods = ("inr",), ("simplecil", "dualprompt")
