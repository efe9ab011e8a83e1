"""Pictures of results. `runs` are the results of one experiment, one for each seed."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle
from pathlib import Path
from textwrap import fill
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hcsoinn.utils.report.pictures import save_picture

Runs = Sequence[Mapping[str, Any]]
MARKERS = "osD^vPX*"


def panels(
    count: int, across: int, size: tuple[float, float], sharey: Literal["none", "row"] = "none"
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, at most `across` in a row, each of this size in inches."""
    down = math.ceil(count / across)
    across = math.ceil(count / down)
    figure = Figure(figsize=(size[0] * across, size[1] * down), layout="constrained")
    grid = list(figure.subplots(down, across, squeeze=False, sharey=sharey).flat)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def save_figure(figure: Figure, path: Path) -> None:
    save_picture(figure, path, "plot", dpi=150)


def describe(results: Mapping[str, Any]) -> str:
    config = results["config"]
    title = f"{Path(config['model_name']).name} on {Path(config['dataset']).name}"
    return f"{title} (scaled down)" if results["scaled_down"] else title


def draw_mean(axes: Axes, x: Sequence[float], by_seed: Any, **style: Any) -> None:
    """The mean of curves [seeds, points], in a band of one standard deviation."""
    values = np.array(by_seed, dtype=float)
    mean = values.mean(axis=0)
    (line,) = axes.plot(x, mean, fillstyle="none", markersize=5, **style)
    if len(values) > 1:
        deviation = values.std(axis=0, ddof=1)
        axes.fill_between(x, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.grid(alpha=0.3)


def curves(experiments: Mapping[str, Runs]) -> Figure:
    """A panel for each experiment: each head's accuracy against the number of classes seen."""
    figure, grid = panels(len(experiments), 3, (6.0, 4.2))
    heads = dict.fromkeys(name for runs in experiments.values() for name in runs[0]["heads"])
    styles = {name: {"color": f"C{i}", "marker": mark} for i, (name, mark) in enumerate(zip(heads, cycle(MARKERS)))}
    for axes, (title, runs) in zip(grid, experiments.items(), strict=True):
        classes = list(accumulate(runs[0]["data"]["task_sizes"]))
        for name in runs[0]["heads"]:
            draw_mean(axes, classes, [run["heads"][name]["top1"] for run in runs], label=name, **styles[name])
        axes.set_title(fill(title, 60, max_lines=3), parse_math=False)
        axes.set(xlabel="Classes seen", ylabel="Top-1 accuracy (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        legend = axes.legend(frameon=False, fontsize="small", ncols=math.ceil(len(runs[0]["heads"]) / 10))
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def matrices(title: str, runs: Runs) -> Figure:
    """A panel for each head: the accuracy on each task, after that task and after each later one."""
    names, n_tasks = list(runs[0]["heads"]), len(runs[0]["data"]["task_sizes"])
    figure, grid = panels(len(names), 4, (3.8, 3.7))
    for axes, name in zip(grid, names, strict=True):
        matrix = np.array([run["heads"][name]["matrix"] for run in runs], dtype=float).mean(axis=0)
        matrix[np.tril_indices(n_tasks, -1)] = np.nan  # a task that has not yet come
        image = axes.imshow(matrix, vmin=0, vmax=100, extent=(0.5, n_tasks + 0.5, n_tasks + 0.5, 0.5))
        for (on, after), value in np.ndenumerate(matrix):
            if n_tasks <= 12 and not np.isnan(value):
                colour = "black" if value > 60 else "white"
                axes.text(after + 1, on + 1, f"{value:.0f}", ha="center", va="center", color=colour, fontsize=8)
        axes.set_title(name, parse_math=False)
        axes.set(xlabel="After task", ylabel="On the classes of task")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=grid, label="Top-1 accuracy (%)", shrink=0.8)
    figure.suptitle(fill(title, 38 * min(len(names), 3), max_lines=3), parse_math=False)
    return figure


def plot_curves(results: dict[str, Any], path: Path) -> None:
    """The curves of one run."""
    save_figure(curves({describe(results): [results]}), path)
