"""A feature source with its heads, and the order of work within a task. A run and `rescore` both follow it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.engine.source import FeatureSource, NotRecorded, Queries
from hcsoinn.models.heads.base import Head, make_heads
from hcsoinn.models.heads.settings import HeadSettings
from hcsoinn.utils.data.tasks import TaskData, task_of
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.log import progress
from hcsoinn.utils.report.metrics import History

if TYPE_CHECKING:
    from hcsoinn.models.engine.callbacks import Callback

SCORING_CHUNK = 8192  # test images, so that the scores of many classes need little memory


class Pipeline[Source: FeatureSource]:
    """One training run and one pass over the images serve every head."""

    def __init__(self, source: Source, settings: HeadSettings) -> None:
        self.source, self.clock = source, source.clock
        self.heads: dict[str, Head] = make_heads(source, settings)
        self.histories: dict[str, History] = defaultdict(History)

    def run(self, tasks: Sequence[TaskData], callbacks: Sequence[Callback] = ()) -> None:
        """Learn and test the tasks that the source has not been through yet."""
        for task in progress(tasks[len(self.source.tasks) :], "tasks"):
            with self.clock("total"):
                for callback in callbacks:
                    callback.on_task_start(task)
                self.learn(task)
                self.test(task)
                for callback in callbacks:
                    callback.on_task_end(task)

    def learn(self, task: TaskData) -> None:
        """Of the earlier tasks' images, only the stored ones are read."""
        with torch.no_grad():
            for name, head in self.heads.items():
                with self._building(name):
                    head.prepare(task.train_ids)
        self.source.advance(task, will_read=any(head.reads_training_images for head in self.heads.values()))
        with torch.no_grad():
            for name, head in self.heads.items():
                with self._building(name):
                    head.follow(task.train_ids)
        self.add(task.train_ids)
        self.source.keep(self.stored_images())

    @torch.no_grad()
    def add(self, ids: np.ndarray) -> None:
        """Have the heads learn images, each with the task in which its class was new."""
        owners = task_of(self.source.labels(ids), self.source.tasks)
        for index in np.unique(owners).tolist():
            for name, head in self.heads.items():
                with self._building(name):
                    head.add(index, ids[owners == index])

    @torch.no_grad()
    def test(self, task: TaskData) -> None:
        """Add each head's accuracy to its history."""
        ids, k = task.test_ids, min(5, task.classes.stop)
        ranked = {name: np.empty((len(ids), k), dtype=np.int64) for name in self.heads}
        for start in range(0, len(ids), SCORING_CHUNK):
            rows = slice(start, start + SCORING_CHUNK)
            with self.clock("embed test images"):
                queries = self.source.queries(ids[rows])
            for name, scores in self.scores(queries):
                ranked[name][rows] = scores.topk(k).indices.numpy(force=True)
        for name, best in ranked.items():
            self.histories[name].add(best, self.source.test_labels(ids), task.test_groups)

    @torch.no_grad()
    def scores(self, queries: Queries) -> Iterator[tuple[str, Tensor]]:
        """Each head's name and its scores [n, classes so far], one head at a time."""
        for name, head in self.heads.items():
            with self.clock(f"score {name}"):
                scores = head.scores(queries)
            yield name, scores

    def seconds(self) -> dict[str, float]:
        return {phase: round(value, 3) for phase, value in self.clock.seconds.items()}

    def stored_images(self) -> set[int]:
        return self.source.rehearsed_images().union(*(head.stored_images() for head in self.heads.values()))

    def summary(self, image_bytes: Mapping[int, int]) -> dict[str, dict[str, Any]]:
        """Each head's entry in results.json, given the size of each stored image."""
        entries = {}
        for name, head in self.heads.items():
            needed = head.needed_images()
            size = sum(image_bytes[id_] for id_ in needed) if needed <= image_bytes.keys() else None
            entries[name] = self.histories[name].summary() | head.facts() | {"stored_image_bytes": size}
        return entries

    @contextmanager
    def _building(self, name: str) -> Iterator[None]:
        try:
            with self.clock(f"build {name}"):
                yield
        except NotRecorded as error:
            raise UserError(f"{name} cannot be rescored: {error}") from None
