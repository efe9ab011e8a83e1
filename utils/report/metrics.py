"""PILOT's metrics: percentages of images, rounded to two decimals. With no image to count, a figure is None."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


def accuracy(correct: np.ndarray) -> float | None:
    return float(np.around(correct.sum() * 100 / len(correct), 2)) if len(correct) else None


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


@dataclass
class History:
    """One head's accuracy after each task so far."""

    top1: list[float | None] = field(default_factory=list)
    top5: list[float | None] = field(default_factory=list)
    by_task: list[list[float | None]] = field(default_factory=list)  # [after task t][on the classes of task i ≤ t]
    old: float | None = 0  # after the newest task, on all the tasks before it

    def add(self, ranked: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        """Record the five best labels [n, ≤ 5] of each test image. `groups` [n] gives the task that each counts for."""
        hits, newest = ranked == labels[:, None], len(self.top1)
        correct, is_new = hits[:, 0], groups == newest
        self.top1.append(accuracy(correct))
        self.top5.append(accuracy(hits.any(axis=1)))
        self.by_task.append([accuracy(correct[groups == task]) for task in range(newest + 1)])
        self.old = accuracy(correct[~is_new]) if newest else 0

    @property
    def average(self) -> float | None:
        return _mean(self.top1)

    @property
    def matrix(self) -> list[list[float | None]]:
        """Entry (i, t) is the accuracy on task i after task t, and 0 for t < i."""
        return [[row[i] if i < len(row) else 0.0 for row in self.by_task] for i in range(len(self.by_task))]

    @property
    def forgetting(self) -> float | None:
        """How far each task but the last has fallen from its best, on average."""
        rows = [[value for value in row if value is not None] for row in self.matrix[:-1] if row[-1] is not None]
        return _mean([max(row) - row[-1] for row in rows])

    def summary(self) -> dict[str, Any]:
        return {
            "top1": self.top1,
            "top5": self.top5,
            "average": self.average,
            "last": self.top1[-1],
            "forgetting": self.forgetting,
            "matrix": self.matrix,
        }
