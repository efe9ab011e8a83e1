"""Figures 4 and 5: accuracy as each setting of the head changes, on one trained network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from hcsoinn.models.heads.registry import HEADS
from hcsoinn.utils.report.plots import draw_mean, panels

from .runs import Run
from .study import NodeTable


class Sweep(NamedTuple):
    symbol: str
    option: str
    values: tuple[float, ...]
    star: bool = False

    @property
    def head(self) -> str:
        return "HC-SOINN+STAR" if self.star else "HC-SOINN"

    def heads(self) -> dict[str, Any]:
        return {f"{self.symbol} = {value:g}": value for value in self.values}


SWEEPS = (
    Sweep("α", "alpha", (0.0, 0.2, 0.4, 0.5, 0.6, 0.8, 1.0)),
    Sweep("K_init", "k_init", (20, 40, 60, 80, 100, 500)),
    Sweep("age_max", "age_max", (1, 3, 5, 10, 20, 30)),
    Sweep("passes", "passes", (0, 1, 2, 3, 4, 5)),
    Sweep("λ", "lam", (0.9, 0.95, 0.99, 0.999, 1.0), star=True),
)


class Figure4(NodeTable):
    """Figure 4: sensitivity to α, K_init, age_max, the passes of refinement and λ."""

    datasets: Sequence[str] = ("cifar",)
    methods: Sequence[str] = ("coda_prompt",)
    record = True  # STAR is swept over λ alone, which changes no anchor

    def rescored_heads(self, run: Run) -> list[Any]:
        sweeps = [sweep for sweep in SWEEPS if run.settings.use_feature_alignment or not sweep.star]
        swept = [{"type": s.head, "name": name, s.option: value} for s in sweeps for name, value in s.heads().items()]
        return ["FC", "NCM", *dict.fromkeys(sweep.head for sweep in sweeps), *swept]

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
                if (default := getattr(run.settings, HEADS[sweep.head].options[sweep.option])) in sweep.values:
                    axes.axvline(sweep.values.index(default), color="grey", linestyle=":", label="The run's value")
                axes.set_xticks(range(len(sweep.values)), [f"{value:g}" for value in sweep.values])
                axes.set_xlabel(f"{sweep.symbol}{', with STAR' if sweep.star else ''}")
            own[0].set_ylabel("Top-1 accuracy (%)")
            own[len(SWEEPS) // 2].set_title(run.caption, parse_math=False)
        figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        return figure


class Figure5(Figure4):
    """Figure 5: the sweeps of Figure 4 on ImageNet-R. λ needs a method whose features drift."""

    datasets, methods = ("inr",), ("simplecil", "dualprompt")
