"""Pictures of results."""

from itertools import accumulate, cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hcsoinn.utils.files import replacing


def plot_curves(results: dict[str, Any], path: Path) -> None:
    """Each head's accuracy against the number of classes seen."""
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    classes = list(accumulate(results["data"]["task_sizes"]))
    for (name, head), marker in zip(results["heads"].items(), cycle("osD^vPX*"), strict=False):
        axes.plot(classes, np.array(head["top1"], dtype=float), marker=marker, fillstyle="none", label=name)
    config = results["config"]
    title = f"{config['model_name']} on {Path(config['dataset']).name}{' (scaled down)' * results['scaled_down']}"
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Classes seen", ylabel="Top-1 accuracy (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=150)
