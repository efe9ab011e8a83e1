"""Figure 3: the first classes' test images, nodes and edges, before and after the features drift."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.heads.base import in_space
from hcsoinn.models.heads.plugin import TopologyHead
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.report.plots import panels
from hcsoinn.utils.report.tables import Number, Table
from hcsoinn.utils.topology.sphere import unit

from .runs import STAR, Run
from .study import Study, notes

CLASSES = 10  # as many as can be told apart by colour
LATER_TASK = 6


def flatten(groups: Sequence[np.ndarray]) -> list[list]:
    """One t-SNE of all the groups of vectors together, split into its groups again."""
    points = unit(np.concatenate(groups))
    flat = TSNE(perplexity=min(30, len(points) - 1), random_state=42).fit_transform(points).astype(float).round(3)
    return [part.tolist() for part in np.split(flat, np.cumsum([len(group) for group in groups])[:-1])]


class Maps(Callback):
    """Finds `panels`. The two of the later task come from one fit, so their test images stand in the same places."""

    def on_task_end(self, task: TaskData) -> None:
        if (done := len(self.source.tasks)) == 1:
            self.ids = task.test_ids[self.source.test_labels(task.test_ids) < CLASSES]
            self.findings["panels"] = self._panels(["HC-SOINN"])
        if done == min(LATER_TASK, self.source.n_tasks):
            self.findings["panels"] += self._panels(["HC-SOINN", "HC-SOINN+STAR"])

    def _panels(self, names: list[str]) -> list[dict[str, Any]]:
        classes, space, labels = self.source.tasks[0][:CLASSES], self.source.space(0), self.source.test_labels(self.ids)
        features = unit(in_space(self.source.queries(self.ids).features, space).numpy(force=True))
        heads = [cast(TopologyHead, self.pipeline.heads[name]).classifiers[space] for name in names]
        shapes = [[head.manifold(label) for label in classes] for head in heads]
        images, *others = flatten([features, *(np.vstack([each.mean, each.nodes]) for own in shapes for each in own)])
        drawn = iter(others)
        return [
            {
                "head": name,
                "task": len(self.source.tasks),
                "images": images,
                "labels": labels.tolist(),
                "graphs": [
                    {"mean": points[0], "nodes": points[1:], "edges": each.edges.tolist()}
                    for each, points in zip(own, drawn, strict=False)
                ],
                # t-SNE bends distances, so the gap that the picture suggests is also measured before it.
                "gap": float(np.mean([1 - (own[c].nodes @ x).max() for x, c in zip(features, labels, strict=True)])),
            }
            for name, own in zip(names, shapes, strict=True)
        ]


class Figure3(Study):
    """Figure 3: t-SNE of the first classes' test images and nodes, without and with STAR."""

    datasets, methods = ("cifar",), ("coda_prompt",)
    record, analysis = True, Maps

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, keys=STAR)]

    def rescored_heads(self, run: Run) -> list[Any]:
        return ["HC-SOINN", "HC-SOINN+STAR"]

    def table(self, runs: Sequence[Run]) -> Table:
        rows: list[list[str | Number]] = []
        for run in runs:
            for same in zip(*(results.findings.panels for results in run.seeds), strict=True):
                accuracy = Number.mean_of(_accuracy(results, same[0]) for results in run.seeds)
                gap = Number.mean_of((panel.gap for panel in same), ".4f")
                rows.append([run.title, same[0].head, Number(same[0].task, style="d"), accuracy, gap])
            if not run.seeds:
                rows.append([run.title, "", *[Number(None)] * 3])
        header = ["Run", "Head", "After task", "Accuracy on task 1", "Cosine distance to the class's nearest node"]
        return Table(header, rows, notes(runs))

    def picture(self, runs: Sequence[Run]) -> Figure:
        """A row for each run, of its first seed."""
        figure, grid = panels(3 * len(runs), 3, (4.6, 4.8))
        for row, run in enumerate(runs):
            first, stale, moved = own = grid[3 * row : 3 * row + 3]
            stale.sharex(moved)
            stale.sharey(moved)
            for axes, panel in zip(own, run.seeds[0].findings.panels, strict=True):
                _draw(axes, panel)
                accuracy = Number(_accuracy(run.seeds[0], panel), style=".1f")
                axes.set_title(f"{panel.head} after task {panel.task}")
                axes.set_xlabel(f"{accuracy}% right on task 1; {panel.gap:.3f} to the nearest node")
            first.set_ylabel(run.caption, parse_math=False)
        key: dict[str, Any] = {"Test image": (".", ""), "Node, with its edges": ("o", "-"), "Class mean": ("X", "")}
        handles = [
            Line2D([], [], color="grey", marker=m, linestyle=line, label=name) for name, (m, line) in key.items()
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
        return figure


def _accuracy(results: Any, panel: Any) -> float:
    return results.heads[panel.head].matrix[0][panel.task - 1]


def _draw(axes: Axes, panel: Any) -> None:
    x, y = np.array(panel.images).T
    axes.scatter(x, y, s=14, c=[f"C{label}" for label in panel.labels], alpha=0.45, linewidths=0)
    for label, graph in enumerate(panel.graphs):
        nodes, colour = np.array(graph.nodes), f"C{label}"
        axes.add_collection(
            LineCollection([nodes[edge] for edge in graph.edges], colors=colour, linewidths=0.7, alpha=0.6)
        )
        axes.scatter(nodes[:, 0], nodes[:, 1], s=28, color=colour, edgecolors="black", linewidths=0.6, zorder=3)
        axes.scatter(graph.mean[0], graph.mean[1], s=100, color=colour, marker="X", edgecolors="black", zorder=4)
    axes.set(xticks=[], yticks=[])
