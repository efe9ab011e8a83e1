"""All that a model has learned, and how it goes to its folder and back. A run and a user's `Model` each hold one."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.base import Learner
from hcsoinn.models.engine import factory
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.live import LiveSource
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.engine.source import Queries
from hcsoinn.models.heads.base import Shared
from hcsoinn.models.task import Batch
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.data.dataset import Split
from hcsoinn.utils.data.embeddings import Embeddings
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.sample_index import SampleIndex, image_shard
from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage import model_folder
from hcsoinn.utils.storage.parts import read_state, write_part
from hcsoinn.utils.storage.state import as_array


class RunEmbedder(Embedder):
    """When a task ends and its features are dropped, it sets them aside for the saved model."""

    def __init__(self, learner: Learner, loader: Loader) -> None:
        super().__init__(learner, loader)
        self.set_aside: list[dict[int, Tensor]] = []  # for each segment, id → [width]

    def keep(self, ids: set[int]) -> None:
        self.set_aside = [self.rows[segment].copy() for segment in self.learner.segments]
        super().keep(ids)

    def take_over(self, ids: np.ndarray) -> Tensor | None:
        """[ids, all segments, width], if the heads have read all of that. No image is embedded for the model's sake."""
        tables, self.set_aside, wanted = self.set_aside, [], ids.tolist()
        if not tables or not wanted or not all(table.keys() >= set(wanted) for table in tables):
            return None
        return torch.stack([torch.stack([table[id_] for id_ in wanted]) for table in tables], dim=1)


class ModelState:
    """A pipeline, with the names of its classes, the index of its images, and their embeddings.

    Labels and ids are never used twice, so that forgetting moves nothing in a learner or a head.
    """

    def __init__(
        self, folder: Path, settings: Settings, backbone: Extractor, machine: Machine, planned_tasks: int
    ) -> None:
        learner = factory.make_learner(settings, backbone, planned_tasks, settings.seed[0])
        self.folder, self.machine = folder, machine
        self.pipeline = Pipeline(LiveSource(learner, settings.seed[0], machine.device), settings)
        self.preprocessing = factory.make_preprocessing(learner)
        self.names: list[str | None] = []  # by label; None for a forgotten class
        self.index, self.embeddings = SampleIndex(), Embeddings()
        self.manifest: model_folder.Manifest | None = None  # as last read or written
        self.calibrations: dict[str, Calibration | None] = {}  # by head, as far as they have been fitted
        self.calibrating = threading.Lock()
        self._image_shards: dict[str, list[int]] = {}  # the ids in each saved part of stored images
        self._network = self._version()  # the one that made the embeddings

    @property
    def learner(self) -> Learner:
        return self.pipeline.source.learner

    @property
    def shared(self) -> Shared:
        return next(iter(self.pipeline.heads.values())).shared

    @property
    def classes(self) -> list[str]:
        """The names, in the order of the columns of scores."""
        return [name for name in self.names if name is not None]

    @property
    def labels(self) -> np.ndarray:
        """The label of each column."""
        return np.flatnonzero([name is not None for name in self.names])

    @property
    def is_frozen(self) -> bool:
        """Whether the method has nothing to train."""
        own = [name for name, _ in self.learner.named_parameters() if not name.startswith("backbone.")]
        return not own and not self.learner.drifts

    @property
    def is_complete(self) -> bool:
        """Whether every image has its embedding. The heads of a saved model are then built from exactly those."""
        return len(self.embeddings) == len(self.index.ids)

    def embedder(self, split: Split) -> RunEmbedder:
        return RunEmbedder(self.learner, Loader(split, self.preprocessing, self.machine))

    def features(self, pixels: Tensor) -> Tensor:
        """From 8-bit test views on the device to [n, all segments, width]."""
        assert self.preprocessing
        images = self.preprocessing.scaler(pixels.device)(pixels)
        unknown = torch.full(images.shape[:1], -1, device=images.device)
        return self.learner.embed(Batch(images, unknown, self.learner.backbone), self.learner.segments)

    def queries(self, features: Tensor) -> Queries:
        """For features [n, all segments, width]. The learner's own classifiers still have the forgotten classes."""
        queries = self.pipeline.source.as_queries(features)
        if not self.shared.forgotten:
            return queries
        columns = torch.from_numpy(self.labels).to(features.device)
        return Queries(features, lambda name: queries.own_scores(name)[:, columns])

    def scores(self, features: Tensor, head: str) -> Tensor:
        """[n, all segments, width] → [n, classes]"""
        return self.pipeline.heads[head].scores(self.queries(features))

    def drop_stale_embeddings(self) -> bool:
        """After training. An embedding is kept only while the network would make the same again."""
        is_stale = self._network != self._version() and len(self.embeddings) > 0
        self._network = self._version()
        if is_stale:
            self.embeddings = Embeddings()
        return is_stale

    def copy(self) -> Self:
        """One to change, while other threads go on asking this one. What never changes is not copied."""
        constants = [each for head in self.pipeline.heads.values() for each in head.constants()]
        clone = copy.copy(self)
        clone.pipeline = copy.deepcopy(self.pipeline, {id(each): each for each in (self.learner.backbone, *constants)})
        clone.names, clone.index = self.names.copy(), self.index.copy()
        clone.embeddings = Embeddings(self.embeddings.blocks.copy())
        clone.calibrations, clone.calibrating = {}, threading.Lock()
        return clone

    def save(self, images: Split, run: dict[str, Any] | None = None) -> None:
        """Replace the model in the folder, which the caller has claimed. `images` are those of the index."""
        learner, heads = self.learner, {name: head.state() for name, head in self.pipeline.heads.items()}
        states = {"learner": self.pipeline.source.state(), "heads": heads, "ledger": self.index.state()}
        shards = self._plan_image_shards() if self.preprocessing else {}  # features are not stored: their run has them
        with model_folder.saving(self.folder, self.manifest):
            parts = {name: write_part(self.folder, name, state) for name, state in states.items()}
            parts |= self._write_embeddings() | self._write_image_shards(images, shards)
            manifest = model_folder.Manifest(
                classes=self.classes,
                forgotten=sorted(self.shared.forgotten),
                task_sizes=[len(classes) for classes in learner.tasks],
                planned_tasks=learner.n_tasks,
                config=learner.settings.model_dump(mode="json") | {"device": None},
                backbone=learner.backbone.fingerprint(),
                preprocessing=self.preprocessing,
                parts=parts,
                run=run,
            )
            self.manifest, self._image_shards = model_folder.write_manifest(self.folder, manifest), shards

    def save_manifest(self, **fields: Any) -> None:
        """Change only `model.json`, in the folder that the caller has claimed."""
        assert self.manifest
        with model_folder.saving(self.folder, self.manifest):
            self.manifest = model_folder.write_manifest(self.folder, self.manifest.changed(**fields))

    def restore(self, saved: model_folder.Saved) -> None:
        """Become the saved model, which has the same settings."""
        manifest, learner = saved.manifest, self.learner
        if manifest.backbone != learner.backbone.fingerprint():
            source = learner.settings.backbone_weights or learner.settings.backbone_type
            raise UserError(f"{saved.folder} was learned with other weights than those of {source}")
        self.names = _names_by_label(manifest, saved.folder)
        self.shared.forgotten = set(manifest.forgotten)
        tasks = [range(*ends) for ends in pairwise(accumulate(manifest.task_sizes, initial=0))]
        shards = {name: part for name, part in saved.parts.items() if name.startswith("images")}
        try:
            self.index = SampleIndex.restored(saved.parts["ledger"], shards.values())
            if not np.array_equal(np.unique(self.index.labels[self.index.ids]), self.labels):
                raise ValueError("it has learned other classes")
            self.pipeline.source.restore(tasks, saved.parts["learner"])
            for name, head in self.pipeline.heads.items():
                if head.has_state:
                    head.restore(saved.parts["heads"][name])
            if manifest.preprocessing and not self.pipeline.stored_images() <= self.index.pixels.keys():
                raise ValueError("some of its stored images are missing")
            self._restore_embeddings(saved)
        except (KeyError, ValueError, RuntimeError) as error:
            raise model_folder.damaged(
                saved.folder, f"its parts do not fit {model_folder.MANIFEST}: {first_line(error)}"
            ) from None
        self.manifest, self.preprocessing, self._network = manifest, manifest.preprocessing, self._version()
        self.calibrations = dict(manifest.calibration)
        self._image_shards = {name: sorted(map(int, part)) for name, part in shards.items()}

    def log_stored_images(self) -> None:
        if count := sum(map(len, self._image_shards.values())):
            log.info(f"The model contains {count} of its training images: share it only where you would share those.")

    def _version(self) -> tuple[dict[int, int], Sequence[int]]:
        return dict(self.learner.versions), self.learner.segments if self.learner.tasks else ()

    def _restore_embeddings(self, saved: model_folder.Saved) -> None:
        shape = (len(self.learner.segments), self.learner.backbone.width)
        for name, part in saved.parts.items():
            if name.startswith("embeddings"):
                self.embeddings.restore(int(name.removeprefix("embeddings")), part, saved.manifest.parts[name])
        if any(block.features.shape[1:] != shape for block in self.embeddings.blocks.values()):
            raise ValueError("its embeddings are of another shape")
        if not np.isin(self.embeddings.ids, self.index.ids).all():
            raise ValueError("it holds embeddings of images that it has not learned")

    def _write_embeddings(self) -> dict[str, str]:
        """Only the blocks that have changed. They are then read from their files, and take no memory of their own."""
        parts = {}
        for number, block in sorted(self.embeddings.blocks.items()):
            name = f"embeddings{number}"
            parts[name] = block.file or write_part(self.folder, name, block.state())
            if block.file is None:
                self.embeddings.restore(number, read_state(self.folder / parts[name]), parts[name])
        return parts

    def _write_image_shards(self, images: Split, shards: dict[str, list[int]]) -> dict[str, str]:
        parts: dict[str, str] = {}
        pixels: dict[int, np.ndarray] = {}
        for name, ids in shards.items():
            if self.manifest and ids == self._image_shards.get(name):
                parts[name] = self.manifest.parts[name]
                pixels |= {id_: self.index.pixels[id_] for id_ in ids}
            elif self.preprocessing:
                parts[name] = write_part(self.folder, name, image_shard(images, ids, self.preprocessing))
                pixels |= {int(id_): as_array(image) for id_, image in read_state(self.folder / parts[name]).items()}
        self.index = replace(self.index, pixels=pixels)
        return parts

    def _plan_image_shards(self) -> dict[str, list[int]]:
        """The stored images by the task of their class, so that a save writes only those of the tasks that changed."""
        ids, stops = sorted(self.pipeline.stored_images()), [classes.stop for classes in self.learner.tasks]
        shards: dict[str, list[int]] = {}
        for id_, task in zip(ids, np.searchsorted(stops, self.index.labels[ids], side="right"), strict=True):
            shards.setdefault(f"images{task}", []).append(id_)
        return shards


def _names_by_label(manifest: model_folder.Manifest, folder: Path) -> list[str | None]:
    total, forgotten, names = sum(manifest.task_sizes), set(manifest.forgotten), iter(manifest.classes)
    expected = total - len(forgotten)
    if not len(set(manifest.classes)) == len(manifest.classes) == expected or max(forgotten, default=0) >= total:
        raise model_folder.damaged(folder / model_folder.MANIFEST, f"expected {expected} different classes")
    return [None if label in forgotten else next(names) for label in range(total)]
