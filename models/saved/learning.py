"""`learn`: make a model from labelled images, or add to the one that is there."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from hcsoinn.models.engine import factory
from hcsoinn.models.plan import TrainingSettings
from hcsoinn.models.saved.keys import model_keys, new_settings
from hcsoinn.models.saved.model import Model, rebuild, saved_settings
from hcsoinn.utils.data.dataset import Split
from hcsoinn.utils.data.images import check_images, open_image
from hcsoinn.utils.data.labelled import as_split, read_labelled
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage import model_folder
from hcsoinn.utils.storage.files import claimed

PLANNED_TASKS = 10  # a recipe's prompt pool is shared out as if for its ten tasks, and grows past them


class Lesson:
    """One call of `learn`. Its new classes are one task. Whatever can be refused is refused before any writing."""

    def __init__(self, folder: Path, source: Path, keys: dict[str, Any]) -> None:
        self.folder, self.source = folder, source
        self.saved = model_folder.read(folder) if model_folder.holds_model(folder) else None
        own = model_keys(keys)
        if self.saved is None:
            model_folder.check_vacant(folder)
            self.settings, ignored = new_settings(keys)
        else:
            manifest = self.saved.manifest
            if manifest.run and len(manifest.task_sizes) < manifest.planned_tasks:
                raise UserError(f"{folder} is the model of an unfinished run; finish that first, with --resume")
            self.settings, ignored = saved_settings(self.saved, own)
        self.ignored = [key for key in keys if key not in own] + ignored
        self.classes, held_out = read_labelled(source, self.saved.manifest.classes if self.saved else ())
        log.info(f"Classes in {source}: {first_few(self.classes, 10)}")
        if held_out:
            log.info(f"{source} is split: its training images are learned, and its test images left for `evaluate`")

    def teach(self, machine: Machine) -> None:
        if self.saved:
            model = rebuild(self.saved, self.settings, machine)
        else:
            backbone = factory.make_backbone(self.settings, machine)
            model = Model(self.folder, self.settings, backbone, machine, PLANNED_TASKS)
        new, fingerprints, names = self._unlearned(model)
        if not len(new):
            log.info(f"Nothing to learn: {self.folder} knows every image in {self.source}")
            return
        check_images(new.items)
        with claimed(self.folder):
            if (
                model_folder.read_manifest(self.folder) if model_folder.holds_model(self.folder) else None
            ) != model.manifest:
                raise UserError(f"{self.folder}: another process has just changed the model; run this again")
            images = self._learn(model, new, range(len(model.classes), len(names)))
            added, model.classes = len(names) - len(model.classes), names
            model.index.add(fingerprints, new.labels)
            model._save(images)
        log.info(
            f"Saved {self.folder}. Classes: {len(names)} ({added} new). Images: {len(model.index)} ({len(new)} new). "
            f"It predicts with {model.head}."
        )
        model.log_stored_images()

    def _unlearned(self, model: Model) -> tuple[Split, list[bytes], list[str]]:
        """The images whose content the model has not learned, their fingerprints, and all class names with theirs."""
        names = list(dict.fromkeys([*model.classes, *self.classes]))
        given = as_split(self.classes, names, open_image)
        fingerprints = given.fingerprints()
        learned = set(model.index.fingerprints)
        is_new = np.array([fingerprint not in learned for fingerprint in fingerprints])
        self._log_relabelled(model, given.take(np.flatnonzero(~is_new)), [*compress(fingerprints, ~is_new)])

        new = given.take(np.flatnonzero(is_new))
        _log_ambiguous(new, [*compress(fingerprints, is_new)])
        kept = np.union1d(np.arange(len(model.classes)), new.labels)  # a new class needs a new image
        new = replace(new, labels=np.searchsorted(kept, new.labels))
        return new, [*compress(fingerprints, is_new)], [names[label] for label in kept]

    def _log_relabelled(self, model: Model, skipped: Split, fingerprints: list[bytes]) -> None:
        if not len(skipped):
            return
        pairs = set(zip(model.index.fingerprints, model.index.labels.tolist(), strict=True))
        moved = [row for row, pair in enumerate(zip(fingerprints, skipped.labels, strict=True)) if pair not in pairs]
        if moved:
            former = model.classes[model.index.labels[model.index.fingerprints.index(fingerprints[moved[0]])]]
            log.warning(
                f"Images that were learned as another class stay in it: {len(moved)}, such as "
                f"{skipped.items[moved[0]]}, as {former!r}. To change a label, learn a new model."
            )

    def _learn(self, model: Model, new: Split, classes: range) -> Split:
        """The new classes first, so that the known ones' images meet the network as it will be."""
        images, pipeline = model.embedder(model.index.followed_by(new)), model.pipeline
        pipeline.source.train = images
        if len(classes) == 1 and isinstance(self.settings, TrainingSettings) and not model.learner.stored_images():
            log.warning("A method trains by telling a call's new classes apart, and this call has only one.")
        if classes:
            nothing = np.empty(0, dtype=np.int64)
            pipeline.learn(TaskData(classes, images.loader.split.ids_of(classes), nothing, nothing))
        more = len(model.index) + np.flatnonzero(new.labels < classes.start)
        pipeline.source.remember(more)  # nothing trains on them, as that would undo the tasks since
        pipeline.add(more)
        if len(more) and model.head == self.settings.own_head and not model.learner.remembers:
            log.warning(
                f"{model.head} learns only by training, so more images of known classes change only other heads."
            )
        return images.loader.split


def _log_ambiguous(images: Split, fingerprints: list[bytes]) -> None:
    first: dict[bytes, int] = {}
    for row, fingerprint in enumerate(fingerprints):
        if images.labels[twin := first.setdefault(fingerprint, row)] != images.labels[row]:
            log.warning(f"{images.items[row]} is a copy of {images.items[twin]}, and is learned in both classes")
