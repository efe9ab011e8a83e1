"""The tables that need nothing but ordinary runs. They share those runs with each other."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from .runs import Run
from .study import HeadTable

TOPOLOGIES = ("HC-SOINN", "HC-SOINN+STAR", "HC-SOINN-W", "HC-SOINN-W+STAR")
LINEAR = ("dualprompt", "coda_prompt", "sema")  # the methods that train a linear layer, which KAC can replace


class Table1(HeadTable):
    """Table 1: seven baselines, with their own classifier (FC) and with HC-SOINN."""

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, ("FC", *TOPOLOGIES))]


class Table2(HeadTable):
    """Table 2: every classifier on the two prompt methods."""

    methods = ("dualprompt", "coda_prompt")

    def runs(self, dataset: str, method: str) -> list[Run]:
        return with_kac(Run(dataset, method, ("FC", "NCM", *TOPOLOGIES)))


class Table6(HeadTable):
    """Table 6: the nodes of a class after the last task."""

    columns = ("Nodes", "Fewest", "Most", "Clusters")

    def runs(self, dataset: str, method: str) -> list[Run]:
        return [Run(dataset, method, ("HC-SOINN", "HC-SOINN-W"))]

    def measure(self, results: Any, head: str) -> Sequence[float]:
        nodes = results.heads[head].nodes
        return mean(nodes), min(nodes), max(nodes), mean(results.heads[head].clusters)


def with_kac(run: Run) -> list[Run]:
    """KAC changes how a method trains, so it is the one head with a run of its own."""
    if run.method not in LINEAR:
        return [run]
    return [run, Run(run.dataset, run.method, ("KAC",), {**run.keys, "use_kac": True})]
