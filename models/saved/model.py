"""A model: a pipeline with its class names, in a folder. Runs, `learn` and `predict` all use this one."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine import factory
from hcsoinn.models.engine.embedding import BATCH_SIZE, Embedder
from hcsoinn.models.engine.live import LiveSource
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.registry import make_settings, method_name
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.task import Batch
from hcsoinn.utils.config.code import check_named_again, named_files
from hcsoinn.utils.config.defaults import stored_config
from hcsoinn.utils.data.dataset import Split
from hcsoinn.utils.data.images import in_threads, open_image
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.sample_index import SampleIndex, album
from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage import model_folder
from hcsoinn.utils.storage.identity import differences
from hcsoinn.utils.storage.parts import write_part

Source = str | os.PathLike | Image.Image

BEST_HEADS = ("HC-SOINN-W+STAR", "HC-SOINN-W", "HC-SOINN+STAR", "HC-SOINN")  # and then the method's own
MOVABLE = ("backbone_weights", "precision", "device")  # the keys that may change with the machine


class Model:
    """`classes` are the class names in the order of their labels, and `head` names the head that predicts."""

    def __init__(
        self, folder: Path, settings: Settings, backbone: Extractor, machine: Machine, planned_tasks: int
    ) -> None:
        learner = factory.make_learner(settings, backbone, planned_tasks, settings.seed[0])
        self.folder, self.machine = folder, machine
        self.pipeline = Pipeline(LiveSource(learner, settings.seed[0], machine.device), settings)
        self.learner = learner
        self.preprocessing = factory.make_preprocessing(learner)
        self.head = next(name for name in (*BEST_HEADS, *self.pipeline.heads) if name in self.pipeline.heads)
        self.classes: list[str] = []
        self.index = SampleIndex()
        self.manifest: model_folder.Manifest | None = None  # as last read or written
        self._albums: dict[str, list[int]] = {}  # the ids in each part of stored images, likewise

    def predict(self, images: Source | Iterable[Source]) -> list[str]:
        """The class name of each path or PIL image."""
        return [self.classes[scores.argmax()] for scores in self._all_scores(images)]

    def scores(self, images: Source | Iterable[Source]) -> np.ndarray:
        """The head's scores [images, classes]. Higher is better; they are not probabilities."""
        return np.array(list(self._all_scores(images)), dtype=np.float32).reshape(-1, len(self.classes))

    def stream(self, images: Iterable[Source]) -> Iterator[tuple[Source, np.ndarray | UserError]]:
        """Each image with its scores [classes], or with the reason why it cannot be read. One batch is in memory."""
        assert self.preprocessing, "only a model of feature files has none"
        view, scale = self.preprocessing.view(augment=False), self.preprocessing.scaler(self.machine.device)
        min_side = self.preprocessing.min_side()

        def pixels(image: Source) -> Tensor | UserError:
            try:
                return view(open_image(image, min_side=min_side))
            except UserError as error:
                return error

        images, size = iter(images), self.learner.embed_batch_size or BATCH_SIZE[self.machine.device.type]
        while batch := list(islice(images, size)):
            for image in batch:
                if isinstance(image, Image.Image):
                    image.load()  # here, as two threads cannot read one file
            views = list(in_threads(pixels, batch))
            readable = [each for each in views if isinstance(each, Tensor)]
            rows = iter(self._score(scale(torch.stack(readable).to(self.machine.device))) if readable else ())
            for image, each in zip(batch, views, strict=True):
                yield image, next(rows) if isinstance(each, Tensor) else each

    def embedder(self, split: Split) -> Embedder:
        return Embedder(self.learner, Loader(split, self.preprocessing, self.machine))

    def _save(self, images: Split, run: dict[str, Any] | None = None) -> None:
        """Replace the model in the folder, which the caller has claimed. `images` are those of the ledger."""
        learner, heads = self.learner, {name: head.state() for name, head in self.pipeline.heads.items()}
        states = {"learner": self.pipeline.source.state(), "heads": heads, "ledger": self.index.state()}
        albums = self._plan_albums()
        with model_folder.saving(self.folder):
            parts = {name: write_part(self.folder, name, state) for name, state in states.items()}
            for name, ids in albums.items():
                if self.manifest and ids == self._albums.get(name):
                    parts[name] = self.manifest.parts[name]
                elif self.preprocessing:  # features are not stored: their run has them
                    parts[name] = write_part(self.folder, name, album(images, ids, self.preprocessing))
            manifest = model_folder.Manifest(
                classes=self.classes,
                task_sizes=[len(classes) for classes in learner.tasks],
                planned_tasks=learner.n_tasks,
                config=learner.settings.model_dump(mode="json") | {"device": None},
                backbone=learner.backbone.fingerprint(),
                preprocessing=self.preprocessing,
                parts=parts,
                run=run,
            )
            model_folder.write_manifest(self.folder, manifest)
            self.manifest, self._albums = manifest, {name: ids for name, ids in albums.items() if name in parts}

    def restore(self, saved: model_folder.Saved) -> None:
        """Become the saved model, which has the same settings."""
        manifest, learner = saved.manifest, self.learner
        if manifest.backbone != learner.backbone.fingerprint():
            source = learner.settings.backbone_weights or learner.settings.backbone_type
            raise UserError(f"{saved.folder} was learned with other weights than those of {source}")
        if len(set(manifest.classes)) != len(manifest.classes) or len(manifest.classes) != sum(manifest.task_sizes):
            raise model_folder.damaged(
                saved.folder / model_folder.MANIFEST, f"expected {sum(manifest.task_sizes)} different classes"
            )
        tasks = [range(*ends) for ends in pairwise(accumulate(manifest.task_sizes, initial=0))]
        albums = {name: part for name, part in saved.parts.items() if name.startswith("images")}
        try:
            self.index = SampleIndex.restored(saved.parts["ledger"], albums.values())
            if self.index.labels.max() + 1 != len(manifest.classes):
                raise ValueError("it has learned another number of classes")
            self.pipeline.source.restore(tasks, saved.parts["learner"])
            for name, head in self.pipeline.heads.items():
                if head.has_state:
                    head.restore(saved.parts["heads"][name])
            if manifest.preprocessing and not self.pipeline.stored_images() <= self.index.pixels.keys():
                raise ValueError("some of its stored images are missing")
        except (KeyError, ValueError, RuntimeError) as error:
            raise model_folder.damaged(
                saved.folder, f"its parts do not fit {model_folder.MANIFEST}: {first_line(error)}"
            ) from None
        self.manifest, self.classes, self.preprocessing = manifest, list(manifest.classes), manifest.preprocessing
        self._albums = {name: sorted(map(int, part)) for name, part in albums.items()}

    def log_stored_images(self) -> None:
        if count := sum(map(len, self._albums.values())):
            log.info(f"The model contains {count} of its training images: share it only where you would share those.")

    def _plan_albums(self) -> dict[str, list[int]]:
        """The stored images by the task of their class, so that a save writes only those of the tasks that changed."""
        ids, stops = sorted(self.pipeline.stored_images()), [classes.stop for classes in self.learner.tasks]
        albums: dict[str, list[int]] = {}
        for id_, task in zip(ids, np.searchsorted(stops, self.index.labels[ids], side="right"), strict=True):
            albums.setdefault(f"images{task}", []).append(id_)
        return albums

    def _all_scores(self, images: Source | Iterable[Source]) -> Iterator[np.ndarray]:
        for _, scores in self.stream([images] if isinstance(images, str | os.PathLike | Image.Image) else images):
            if isinstance(scores, UserError):
                raise scores
            yield scores

    @torch.no_grad()
    def _score(self, images: Tensor) -> np.ndarray:
        learner, unknown = self.learner, torch.full((len(images),), -1, device=images.device)
        features = learner.embed(Batch(images, unknown, learner.backbone), learner.segments)
        return (
            self.pipeline.heads[self.head].scores(self.pipeline.source.as_queries(features)).float().numpy(force=True)
        )


def saved_settings(saved: model_folder.Saved, keys: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The settings of a model of images, and the keys that have no effect. Keys may repeat them, or be movable."""
    config = stored_config(saved.manifest.config)
    check_named_again(config, keys, saved.folder)
    weights = config.get("backbone_weights")
    if weights and not str(weights).endswith(".safetensors") and "backbone_weights" not in keys:
        raise UserError(
            f"{saved.folder} names the weights {weights}, and only safetensors are opened on a model's word; "
            "if you trust the file, name it yourself, with --set backbone_weights=FILE or in changes"
        )
    if saved.manifest.preprocessing is None:
        raise UserError(f"{saved.folder} was learned from a feature file, so it has no backbone to read images with")
    own_code = {key: keys[key] for key in named_files(config)}  # the files may have moved
    try:
        before = make_settings(config | own_code)[0].model_dump()
    except UserError as error:
        raise UserError(f"{saved.folder / model_folder.MANIFEST}: {error}") from None
    changed = "model_name"
    if method_name(config | dict(keys)) == before["model_name"]:
        settings, ignored = make_settings(config | dict(keys))
        changed = ", ".join(differences(before, settings.model_dump() | {key: before[key] for key in MOVABLE}))
    if changed:
        raise UserError(f"{saved.folder} keeps the settings that it was made with, and these differ in {changed}")
    return settings, ignored


def rebuild(saved: model_folder.Saved, settings: Settings, machine: Machine) -> Model:
    backbone = factory.make_backbone(settings, machine, crop=True)
    model = Model(saved.folder, settings, backbone, machine, saved.manifest.planned_tasks)
    model.restore(saved)
    model.pipeline.heads = {name: head for name, head in model.pipeline.heads.items() if head.has_state}
    if not model.pipeline.heads:
        raise UserError(f"{saved.folder} holds no head, as those of its run have no state and restore")
    if model.head not in model.pipeline.heads:
        model.head = next(iter(model.pipeline.heads))
    return model


def load(
    folder: str | os.PathLike,
    head: str | None = None,
    device: str | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Model:
    """Open a saved model, on the best device unless one is named.

    `head` chooses among the model's heads. `changes` may give `backbone_weights` and `precision` for this machine.
    """
    saved = model_folder.read(Path(folder))
    settings, _ = saved_settings(saved, changes or {})
    machine = Machine.choose(settings.device, device)
    # Building a learner seeds PyTorch, which is the caller's to do.
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if machine.device.type == "cuda" else []):
        model = rebuild(saved, settings, machine)
    if head and head not in model.pipeline.heads:
        raise UserError(f"{folder} has no head {head!r}; it has {', '.join(model.pipeline.heads)}")
    model.head = head or model.head
    return model
