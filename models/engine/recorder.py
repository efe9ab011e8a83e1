"""Writes a run's record, whose format is in record.py. It keeps each feature that is read, once."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.base import Learner
from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.engine.live import LiveSource
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.record import MANIFEST_PARTS, feature_table, read_file, score_table
from hcsoinn.models.engine.source import Queries
from hcsoinn.utils import distributed
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage.parts import write_part
from hcsoinn.utils.storage.run_folder import RECORD_MANIFEST, read_json, write_json
from hcsoinn.utils.storage.state import State, as_array

AUTOMATIC_BYTES = 5e9  # a seed's record that could be larger is written only if the config asks for it
FILE_BYTES = 2**28  # rows wait in memory until there are this many bytes, or the task ends
EMBEDDED_AT_ONCE = 4096  # old images


class Recorder(Callback):
    source: LiveSource

    def __init__(
        self, pipeline: Pipeline[LiveSource], folder: Path, tasks: Sequence[TaskData], every_image: bool
    ) -> None:
        super().__init__(pipeline)
        self.folder, self.task_data, self.every_image = folder, tasks, every_image
        self.n_images = max(len(self.source.train.loader.split), len(self.source.test.loader.split))
        self.held: dict[str, np.ndarray] = defaultdict(partial(np.zeros, self.n_images, dtype=bool))  # by table and id
        self.waiting: dict[str, list[tuple[np.ndarray, Tensor]]] = defaultdict(list)
        self.waiting_bytes = 0
        self.files: list[str] = []  # of the current task
        self.manifest, earlier = distributed.on_rank0(self._open)
        for table, ids in earlier:
            self.held[table][ids] = True
        if self.manifest["tasks"]:  # a restored learner counts its changes from zero
            self.source.versions.update(dict(enumerate(self.manifest["tasks"][-1]["versions"])))
        self.source.recorder, self.source.train.keeps_frozen = self, every_image

    def add_features(self, split: str, ids: np.ndarray, segments: Sequence[int], features: Tensor) -> None:
        for column, segment in enumerate(segments):
            self._add(feature_table(split, segment, self.source.versions[segment]), ids, features[:, column])

    def add_queries(self, ids: np.ndarray, queries: Queries) -> None:
        self.add_features("test", ids, self.source.segments, queries.features)
        for name in self.source.own_heads:
            self._add(score_table(name, len(self.source.tasks) - 1), ids, queries.own_scores(name))

    def on_task_start(self, task: TaskData) -> None:
        if self.every_image and self.source.tasks:
            self._read_missing(task.train_ids, keep=True)

    def on_task_end(self, task: TaskData) -> None:
        source = self.source
        if self.every_image:
            seen = [each.train_ids for each in self.task_data[: len(source.tasks)]]
            self._read_missing(np.unique(np.concatenate(seen)), keep=False)
        with self.pipeline.clock("record"):
            subspaces, rehearsed = source.subspaces(), np.array(sorted(source.rehearsed_images()), dtype=np.int64)
            self._flush({"subspaces": subspaces and subspaces._asdict(), "rehearsed": rehearsed})
            versions = [source.versions[segment] for segment in source.segments]
            self.manifest["tasks"].append({"versions": versions, "files": self.files})
            self.files = []
            self._write_manifest()

    def finish(self, image_bytes: dict[int, int]) -> None:
        self.manifest["image_bytes"] = image_bytes
        self._write_manifest()

    def _read_missing(self, ids: np.ndarray, keep: bool) -> None:
        """Have the source embed those of the images that the record lacks. With `keep`, the heads will read them."""
        source = self.source
        held = [self.held[feature_table("train", s, source.versions[s])][ids] for s in source.segments]
        missing = [segment for segment, own in zip(source.segments, held, strict=True) if not own.all()]
        ids = ids[~np.all(held, axis=0)]
        with self.pipeline.clock("embed for the record"):
            for start in range(0, len(ids), EMBEDDED_AT_ONCE):
                source.features(ids[start : start + EMBEDDED_AT_ONCE], missing)
                if not keep:
                    source.keep(self.pipeline.stored_images())

    def _add(self, table: str, ids: np.ndarray, rows: Tensor) -> None:
        with self.pipeline.clock("record"):
            ids, places = np.unique(ids, return_index=True)
            if (new := ~self.held[table][ids]).any():
                self.held[table][ids] = True
                rows = rows.detach()[places[new]].to("cpu", torch.promote_types(rows.dtype, torch.float32))
                self.waiting[table].append((ids[new], rows))
                self.waiting_bytes += rows.nbytes
            if self.waiting_bytes > FILE_BYTES:
                self._flush({})

    def _flush(self, state: State) -> None:
        def write() -> str:
            tables = {}
            for table, pieces in self.waiting.items():
                ids, rows = np.concatenate([ids for ids, _ in pieces]), torch.cat([rows for _, rows in pieces])
                tables[table] = {"ids": np.sort(ids), "rows": rows[ids.argsort()]}
            return write_part(self.folder, f"task{len(self.manifest['tasks'])}", state | {"tables": tables})

        self.files.append(distributed.on_rank0(write))
        self.waiting.clear()
        self.waiting_bytes = 0

    def _write_manifest(self) -> None:
        distributed.on_rank0(lambda: write_json(self.folder / RECORD_MANIFEST, self.manifest))

    def _open(self) -> tuple[dict[str, Any], list[tuple[str, np.ndarray]]]:
        """The manifest of the tasks that the learner has been through, and the ids that their tables hold."""
        source, tasks = self.source, []
        self.folder.mkdir(exist_ok=True)
        if source.tasks:
            tasks = read_json(self.folder / RECORD_MANIFEST, "record", MANIFEST_PARTS).tasks[: len(source.tasks)]
        data = {
            "train_labels": source.train.loader.split.labels,
            "test_labels": source.test.loader.split.labels,
            "tasks": [vars(task) | {"classes": [task.classes.start, task.classes.stop]} for task in self.task_data],
        }
        spaces = map(source.space, range(source.n_tasks))
        manifest = {
            "every_image": self.every_image,
            "seed": source.seed,
            "width": source.width,
            "own_heads": source.own_heads,
            "spaces": [[space.start, space.stop] for space in spaces],
            "data": write_part(self.folder, "data", data),
            "tasks": list(tasks),
        }
        write_json(self.folder / RECORD_MANIFEST, manifest)
        files = [name for task in tasks for name in task.files]
        for path in self.folder.glob("*.safetensors*"):  # of a task that was cut short
            if path.name not in (manifest["data"], *files):
                path.unlink()
        tables = (table for name in files for table in read_file(self.folder, name)["tables"].items())
        return manifest, [(name, as_array(table["ids"]).copy()) for name, table in tables]


def plan_record(choice: bool | str, pipeline: Pipeline[LiveSource], tasks: Sequence[TaskData], place: Path) -> bool:
    """Whether a run that starts now is recorded. It says so, with the size."""
    size = record_bytes(pipeline, tasks, choice == "all")
    free = distributed.on_rank0(lambda: shutil.disk_usage(place).free)
    if choice == "auto" and size > min(AUTOMATIC_BYTES, free / 2):
        log.info(f"This run keeps no record for rescore, as that could take {_shown(size)}; --set record=true keeps it")
        return False
    log.info(f"The record for rescore takes at most {_shown(size)}")
    return True


def record_bytes(pipeline: Pipeline[LiveSource], tasks: Sequence[TaskData], every_image: bool) -> int:
    """An upper bound, from which heads read what and whether the features can drift."""
    source, heads, learner = pipeline.source, pipeline.heads.values(), pipeline.source.learner
    n_segments = [source.space(task).stop for task in range(len(tasks))]
    sizes = np.array([len(task.train_ids) for task in tasks])
    reads_before = every_image or any(head.reads_before_training for head in heads)
    ever = np.zeros((len(tasks), n_segments[-1]))  # the most images of each task that are read in each segment
    rows = values = 0.0
    for newest, task in enumerate(tasks):
        now = np.zeros_like(ever)
        now[newest, source.space(newest)] = np.inf
        for head in heads:
            if head.reads_training_images:
                now[newest, head.segments_read(newest, newest)] = np.inf
            for old in range(newest if head.images_per_class else 0):
                now[old, head.segments_read(old, newest)] += head.images_per_class * len(tasks[old].classes)
        if every_image:
            now[: newest + 1, : n_segments[newest]] = np.inf
        if reads_before:
            now[newest + 1 : newest + 2, : n_segments[newest]] = np.inf
        now = np.minimum(now, sizes[:, None])
        ever = np.maximum(ever, now)
        rows += now.sum() + len(task.test_ids) * n_segments[newest]
        values += len(task.test_ids) * (task.classes.stop + 2) * len(source.own_heads)
        values += 6 * len(task.test_ids) + 4 * len(task.train_ids) + 2 * sizes[: newest + 1].sum()  # ids and labels
        if type(learner).subspaces is not Learner.subspaces:
            values += task.classes.stop * n_segments[newest] * (source.width + 1)
    if not learner.drifts:
        rows = ever.sum() + len(np.unique(np.concatenate([task.test_ids for task in tasks]))) * n_segments[-1]
    return int(4 * (rows * (source.width + 2) + values))  # float32, and an id takes two values' room


def _shown(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size // 10**6 + 1} MB"
