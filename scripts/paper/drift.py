"""Figure 1: how far the first task's classes change shape as later tasks are learned."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.live import LiveSource
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.report.plots import MARKERS, draw_mean, panels
from hcsoinn.utils.report.tables import Number, Table

from .runs import Run
from .study import Study, notes

QUASI_LINEAR = 0.1  # the paper's threshold


def procrustes_distance(before: np.ndarray, after: np.ndarray) -> float:
    """What no shift, rotation and scaling of `before` [n, width] can match of `after`, in [0, 1].

    With both centred and of unit norm, this is √(1 − ‖XᵀY‖²) in the nuclear norm: the root of SciPy's disparity.
    """
    x, y = (points - points.mean(axis=0, dtype=np.float64) for points in (before, after))
    if not (size := np.linalg.norm(x) * np.linalg.norm(y)):  # a single point has no shape
        return 0.0
    r_x, r_y = (np.asarray(np.linalg.qr(points.T, mode="r")) for points in (x, y))  # [n, n] in place of [width, width]
    return float(np.sqrt(max(0, 1 - (np.linalg.norm(r_x @ r_y.T, "nuc") / size) ** 2)))


class Drift(Callback):
    """Finds `distances` [tasks, classes], on all training images of the first task, in that task's space."""

    source: LiveSource

    def on_task_end(self, task: TaskData) -> None:
        source, is_first = self.source, len(self.source.tasks) == 1
        if is_first:
            self.ids = task.train_ids
            self.images = Embedder(source.learner, source.train.loader)  # its own, which no head sees
        features = self.images(self.ids, source.space(0)).flatten(1).numpy(force=True)
        now = [features[source.labels(self.ids) == label] for label in source.tasks[0]]
        if is_first:
            self.reference = now
        self.findings.setdefault("distances", []).append([*map(procrustes_distance, self.reference, now, strict=False)])


class Figure1(Study):
    """Figure 1: the Procrustes distance of the first task's classes from their first shape (Eq. 3)."""

    datasets, methods = ("cifar", "cub"), ("dualprompt", "coda_prompt", "cllora")
    analysis = Drift

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, keys={"use_hc_soinn": False, "use_feature_alignment": False})]

    def table(self, runs: Sequence[Run]) -> Table:
        rows: list[list[str | Number]] = []
        for run in runs:
            by_task = enumerate(zip(*_curves(run), strict=True), start=1)
            cells = [[Number(task, style="d"), Number.mean_of(by_seed, ".3f")] for task, by_seed in by_task]
            rows += [[run.data_label, run.method_label, *each] for each in cells or [[Number(None)] * 2]]
        return Table(["Data set", "Method", "Task", "Distance"], rows, notes(runs))

    def picture(self, runs: Sequence[Run]) -> Figure:
        datasets, methods = ([*dict.fromkeys(getattr(run, part) for run in runs)] for part in ("dataset", "method"))
        figure, grid = panels(len(datasets), 3, (5.6, 3.8))
        for run in runs:
            axes, style, curves = grid[datasets.index(run.dataset)], methods.index(run.method), _curves(run)
            tasks = range(1, len(curves[0]) + 1)
            draw_mean(axes, tasks, curves, label=run.method_label, color=f"C{style}", marker=MARKERS[style])
            axes.set_title(f"{run.data_label}{run.scale}", parse_math=False)
        for axes in grid:
            axes.axhline(QUASI_LINEAR, color="red", linestyle="--", linewidth=1, label="The paper's threshold")
            axes.set(xlabel="Task", ylabel="Mean Procrustes distance", ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.legend(frameon=False, fontsize="small")
        return figure


def _curves(run: Run) -> list[list[float]]:
    """The mean over classes: [seeds, tasks]."""
    return [np.mean(results.findings.distances, axis=1).tolist() for results in run.seeds]
