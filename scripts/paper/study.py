"""What a study is: the runs behind one table or figure, and how they are shown."""

import tomllib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.utils.report.compare import over_seeds
from hcsoinn.utils.report.tables import Number, Table

from .runs import BASELINES, DATASETS, Run

PUBLISHED = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))


class Study(ABC):
    """Its name is its class's, in lower case, and the first line of its docstring is its title."""

    datasets: Sequence[str] = tuple(DATASETS)  # the paper's choice, unless the user makes another
    methods: Sequence[str] = tuple(BASELINES)
    suited: Sequence[str] = tuple(BASELINES)  # the methods that the user may choose
    record: bool | str = False  # as the config key. With a record, the study rescores it with `rescored_heads`
    analysis: type[Callback] | None = None  # it looks into that rescoring, or else into a run of its own

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def title(self) -> str:
        return str(self.__doc__).partition("\n")[0]

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method)]

    def rescored_heads(self, run: Run) -> list[Any]:
        """As the config key `heads`."""
        return ["FC"]

    @abstractmethod
    def table(self, runs: Sequence[Run]) -> Table:
        """For a figure, the numbers in it."""

    def picture(self, runs: Sequence[Run]) -> Figure | None:
        """Of the runs that finished."""
        return None


class HeadTable(Study):
    """A row for each head of each run. Where it is fair, a figure is followed by the paper's and the difference."""

    columns: Sequence[str] = ("Average", "Last")  # the paper's figures are for the first ones
    style: str = ".2f"

    def measure(self, results: Any, head: str) -> Sequence[float | None]:
        """The figure of each column, from one seed's results."""
        return results.heads[head].average, results.heads[head].last

    def published(self, run: Run) -> dict[str, list[float]]:
        rows = PUBLISHED.get(self.name, {}).get(run.method, {})
        return {head: figures[run.dataset] for head, figures in rows.items() if run.dataset in figures}

    def heads(self, run: Run) -> list[str]:
        """Those that it scored. A run that failed keeps the paper's rows, empty."""
        known = list(run.seeds[0].heads if run.seeds else self.published(run))
        return [head for head in run.heads or known if head in known] or ["(none)"]

    def table(self, runs: Sequence[Run]) -> Table:
        entries = [(run, head) for run in runs for head in self.heads(run)]
        theirs = [self.published(run).get(head, []) if run.comparable else [] for run, head in entries]
        compared = max(map(len, theirs))

        header = ["Data set", "Method", "Head"]
        for column, name in enumerate(self.columns):
            header += [name, f"{name}, paper", f"{name}, Δ"] if column < compared else [name]
        rows = []
        for (run, head), paper in zip(entries, theirs, strict=True):
            measured = [self.measure(results, head) for results in run.seeds if head in results.heads]
            row: list[str | Number] = [run.data_label, run.method_label, head]
            for column in range(len(self.columns)):
                row.append(
                    ours := over_seeds([figures[column] for figures in measured], dict(run.settings), self.style)
                )
                if column < compared:
                    row += self._against(ours.value, paper[column] if paper else None)
            rows.append(row)
        return Table(header, rows, notes(runs))

    def _against(self, ours: float | None, paper: float | None) -> list[Number]:
        difference = None if ours is None or paper is None else ours - paper
        return [Number(paper, style=self.style), Number(difference, style=f"+z{self.style}")]


class NodeTable(HeadTable):
    """Accuracy beside the nodes a class that it took."""

    columns = ("Average", "Last", "Nodes")

    def measure(self, results: Any, head: str) -> Sequence[float | None]:
        nodes = results.heads[head].get("nodes")
        return *super().measure(results, head), mean(nodes) if nodes else None


def notes(runs: Sequence[Run]) -> list[str]:
    """Each note once, with the runs that it holds for unless it holds for all."""
    holders = defaultdict(list)
    for run in runs:
        for note in run.notes():
            holders[note].append(run)
    return [note if len(some) == len(runs) else f"{_names(some, runs)}. {note}" for note, some in holders.items()]


def _names(some: Sequence[Run], runs: Sequence[Run]) -> str:
    """A data set's name stands for all of its runs."""
    others = {run.data_label for run in runs if run not in some}
    return "; ".join(dict.fromkeys(run.title if run.data_label in others else run.data_label for run in some))
