"""The record of a run as a feature source. It needs no backbone, no images and no GPU.

`record.json` lists the tasks and their files. A file holds tables of rows by image id. A table is the features of one
segment at one version, such as `train/0/3`, or the scores of an own classifier after one task, such as `FC/scores/3`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.engine.source import FeatureSource, NotRecorded, Queries
from hcsoinn.models.heads.subspaces import Subspaces
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Stopwatch
from hcsoinn.utils.storage.parts import read_part
from hcsoinn.utils.storage.run_folder import RECORD_MANIFEST, read_json
from hcsoinn.utils.storage.state import State, as_array

MANIFEST_PARTS = ("every_image", "seed", "width", "own_heads", "spaces", "data", "tasks")


def feature_table(split: str, segment: int, version: int) -> str:
    return f"{split}/{segment}/{version}"


def score_table(head: str, task: int) -> str:
    return f"{head}/scores/{task}"


def read_file(folder: Path, name: str) -> State:
    """One of the files that a record's manifest names."""
    if Path(name).name != name or not (folder / name).is_file():
        raise UserError(f"{folder}: the record is damaged, as it lacks {name}")
    return read_part(folder / name)


class Table:
    """Rows by image id, in pieces that stay mapped from their files."""

    def __init__(self) -> None:
        self.pieces: list[tuple[np.ndarray, Tensor]] = []

    def take(self, ids: np.ndarray) -> Tensor | None:
        """The rows of these images, or None if any is missing."""
        if not self.pieces:
            return None
        rows, found = self.pieces[0][1].new_empty(len(ids), *self.pieces[0][1].shape[1:]), 0
        for own, values in self.pieces:  # each piece is sorted by id, and no id is in two
            places = np.searchsorted(own, ids).clip(max=len(own) - 1)
            present = np.flatnonzero(own[places] == ids)
            rows[torch.from_numpy(present)] = values[torch.from_numpy(places[present])]
            found += len(present)
        return rows if found == len(ids) else None


class RecordSource(FeatureSource):
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device, self.clock = folder, device, Stopwatch(device)
        self.manifest = manifest = read_json(folder / RECORD_MANIFEST, "record", MANIFEST_PARTS)
        self.width, self.n_tasks, self.own_heads = manifest.width, len(manifest.tasks), manifest.own_heads
        self.seed, self.tasks, self.versions = manifest.seed, [], Counter()
        self.data = read_file(folder, manifest.data)
        self.image_bytes = {int(id_): size for id_, size in manifest.get("image_bytes", {}).items()}
        self.tables: dict[str, Table] = defaultdict(Table)
        self.task_states: list[State] = []
        for task in manifest.tasks:
            for state in (read_file(folder, name) for name in task.files):
                for name, table in state["tables"].items():
                    self.tables[name].pieces.append((as_array(table["ids"]), table["rows"]))
            self.task_states.append(state)  # the last file of a task also holds what is not a table

    def task_data(self) -> list[TaskData]:
        return [
            TaskData(
                range(*task["classes"]), *(as_array(task[key]) for key in ("train_ids", "test_ids", "test_groups"))
            )
            for task in self.data["tasks"]
        ]

    def advance(self, task: TaskData, will_read: bool = True) -> None:
        versions = self.manifest.tasks[len(self.tasks)].versions
        self.versions = Counter(dict(enumerate(versions)))
        self.tasks.append(task.classes)

    def space(self, task: int) -> range:
        return range(*self.manifest.spaces[task])

    def features(self, ids: np.ndarray, segments: Sequence[int]) -> Tensor:
        return self._features("train", ids, segments)

    def labels(self, ids: np.ndarray) -> np.ndarray:
        return as_array(self.data["train_labels"])[ids]

    def queries(self, ids: np.ndarray) -> Queries:
        task = len(self.tasks) - 1
        return Queries(
            self._features("test", ids, self.segments), lambda name: self._take(score_table(name, task), ids)
        )

    def test_labels(self, ids: np.ndarray) -> np.ndarray:
        return as_array(self.data["test_labels"])[ids]

    def subspaces(self) -> Subspaces | None:
        if (state := self.task_states[len(self.tasks) - 1]["subspaces"]) is None:
            return None
        return Subspaces(state["prototypes"].to(self.device), state["weights"].to(self.device), state["separate"])

    def rehearsed_images(self) -> set[int]:
        return set(self.task_states[len(self.tasks) - 1]["rehearsed"].tolist())

    def _features(self, split: str, ids: np.ndarray, segments: Sequence[int]) -> Tensor:
        tables = [feature_table(split, segment, self.versions[segment]) for segment in segments]
        return torch.stack([self._take(table, ids) for table in tables], dim=1)

    def _take(self, table: str, ids: np.ndarray) -> Tensor:
        if (rows := self.tables[table].take(ids)) is not None:
            return rows.to(self.device)
        if not table.startswith("train/"):
            raise UserError(f"{self.folder}: the record is damaged, as it lacks rows of {table}")
        done, labels = len(self.tasks), self.labels(ids)
        if labels.max() >= self.tasks[-1].stop:
            missing = f"task {done + 1}'s images as they were before its training"
        elif labels.min() >= self.tasks[-1].start:
            missing = f"task {done}'s training images"
        else:
            missing = f"some earlier training images after task {done}"
        raise NotRecorded(f"{self.folder} lacks the features of {missing}; run again with --set record=all")
