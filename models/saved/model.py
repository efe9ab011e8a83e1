"""The model that `hcsoinn.create` and `hcsoinn.load` hand to users, and that the commands call."""

import copy
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine import factory
from hcsoinn.models.engine.embedding import BATCH_SIZE
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.plan import TrainingSettings
from hcsoinn.models.saved import validation
from hcsoinn.models.saved.editing import Edit, needs_photos
from hcsoinn.models.saved.info import describe
from hcsoinn.models.saved.keys import Request, needs_images
from hcsoinn.models.saved.learning import LabelUpdate, as_examples, as_name, find_learned
from hcsoinn.models.saved.predictor import Images, Neighbour, Network, Predictor, as_collection
from hcsoinn.models.saved.state import ModelState
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.data.class_names import class_name, match_names
from hcsoinn.utils.data.images import ImageSource
from hcsoinn.utils.data.sample_index import FORGOTTEN
from hcsoinn.utils.errors import UserError, first_few, suggest
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage import model_folder
from hcsoinn.utils.storage.files import claimed
from hcsoinn.utils.storage.state import as_array

BEST_HEADS = ("HC-SOINN-W+STAR", "HC-SOINN-W", "HC-SOINN+STAR", "HC-SOINN")  # and then the method's own
PLANNED_TASKS = 10  # a recipe's prompt pool is shared out as if for its ten tasks, and grows past them
BACKBONE_KEYS = {"backbone_type", "backbone_weights", "image_size", "precision"}


class TorchNetwork(Network):
    def __init__(self, state: ModelState, head: str) -> None:
        assert state.preprocessing, "only a model of feature files has none"
        self.state, self.head, self.classes, self.preprocessing = state, head, state.classes, state.preprocessing
        self.batch_size = state.learner.embed_batch_size or BATCH_SIZE[state.machine.device.type]
        self._has_warned = False
        self.width = len(state.learner.segments) * state.learner.backbone.width

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = self.features(torch.from_numpy(pixels).to(self.state.machine.device))
        return as_array(self.state.scores(features, self.head).float()), as_array(features.flatten(1).float())

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """From 8-bit pixels on the device to [n, all segments, width]. An export traces this."""
        return self.state.features(pixels)

    def calibration(self) -> Calibration:
        if (found := validation.calibration(self.state, self.head)) is None:
            raise needs_photos(self.state, "probability and known need the embeddings of the learned images")
        return found

    def nearest(self, embeddings: np.ndarray, count: int) -> list[list[Neighbour]]:
        state, index = self.state, self.state.index
        if not len(state.embeddings):
            raise needs_photos(state, "naming the nearest images needs their embeddings")
        if not state.is_complete and not self._has_warned:
            self._has_warned = True
            share = f"{len(state.embeddings):,} of the {len(index.ids):,} learned photos"
            log.warning(f"Only {share} have embeddings, so only those are named; learn the others again to add them")
        ids, cosines = state.embeddings.nearest(embeddings, count)
        return [
            [Neighbour(index.name(id_), str(state.names[index.labels[id_]]), cosine) for id_, cosine in pairs]
            for pairs in map(zip, ids.tolist(), cosines.tolist(), strict=True)
        ]

    def fingerprints(self) -> set[bytes]:
        return set(self.state.index.fingerprints)


class Model(Predictor):
    """A model in a folder. It can be asked about images, and each change to it is saved at once.

    A change is made to a copy, under the folder's lock, and only if the folder still holds the model that was read.
    Other threads get the old model's answers until it is saved, and a change that fails leaves no trace.
    """

    def __init__(self, state: ModelState, request: Request) -> None:
        self.folder, self._state, self._request = state.folder, state, request
        self._head: str | None = None
        self._changing = threading.RLock()

    @classmethod
    def new(cls, folder: Path, request: Request, settings: Settings, machine: Machine) -> Self:
        if model_folder.holds_model(folder):
            raise UserError(f"{folder} holds a model already; open it with hcsoinn.load")
        model_folder.check_vacant(folder)
        if left_out := request.heads_left_out():
            log.info(f"No images are stored without --keep-images, so these heads are left out: {first_few(left_out)}")
        with _own_random_numbers(machine):
            backbone = factory.make_backbone(settings, machine)
            return cls(ModelState(folder, settings, backbone, machine, PLANNED_TASKS), request)

    @classmethod
    def opened(cls, saved: model_folder.Saved, request: Request, settings: Settings, machine: Machine) -> Self:
        return cls(_restored(saved, settings, machine), request)

    @property
    def classes(self) -> list[str]:
        return self._state.classes

    @property
    def heads(self) -> list[str]:
        return list(self._state.pipeline.heads)

    @property
    def head(self) -> str:
        """The name of the head that answers. Unless it is set, that is the model's best."""
        return self._head_of(self._state)

    @head.setter
    def head(self, name: str) -> None:
        if name not in self.heads:
            raise UserError(f"{self.folder} has no head {name!r}; it has {first_few(self.heads, 12)}")
        self._head = name

    def network(self) -> TorchNetwork:
        state = self._learned()
        return TorchNetwork(state, self._head_of(state))

    def info(self) -> dict[str, Any]:
        """What `info --json` prints. It cross-validates the head on all the kept embeddings."""
        state = self._learned()
        return describe(state, self._head_of(state))

    def learn(self, images: Images | os.PathLike, labels: Any = None) -> Self:
        """Learn images with their class names, one for each or one for all, or else a folder or a label file.

        An image that the model knows is skipped, or moved if it now has another label. New classes are one task.
        """
        with self._changing:
            images, names = as_examples(images, labels, self.classes)
            state = self._copy()
            update = LabelUpdate.plan(state.index, state.names, images, names)
            supplied = np.count_nonzero(~state.embeddings.holds(np.array(list(update.photos)))) - update.added
            if not (update.added or update.moved or update.found or supplied):
                model_folder.check_unchanged(self.folder, self._state.manifest)
                log.info(f"Nothing to learn: {self.folder} knows every one of these images")
                return self
            self._warn_of(update, state)
            self._edit(state, update.labels, update.photos, update.names)
        if update.moved:
            log.info(f"Images that have moved to another class: {update.moved}")
        if supplied:
            log.info(f"Known images whose embeddings are kept from now on: {supplied}")
        self._log_saved(f" ({len(update.names)} new)", f" ({update.added} new)")
        return self

    def forget(self, classes: str | Iterable[str] | None = None, images: Images | None = None) -> Self:
        """Remove whole classes, single images, or both. A class goes with its last image.

        An image is found by its content, or by the path that it was learned from. A folder stands for all in it.
        """
        with self._changing:
            self._learned()
            state = self._copy()
            classes, images = () if classes is None else classes, () if images is None else images
            gone = [self._label(name) for name in (classes if _is_collection(classes) else [classes])]
            ids = find_learned(state.index, as_collection(images), self.folder)
            if not gone and not len(ids):
                raise UserError("forget needs a class or an image")
            labels = np.where(np.isin(state.index.labels, gone), FORGOTTEN, state.index.labels)
            labels[ids] = FORGOTTEN
            n_classes, n_images = len(state.classes), len(state.index.ids)
            self._edit(state, labels)
        self._log_saved(
            f" ({n_classes - len(state.classes)} forgotten)", f" ({n_images - len(state.index.ids)} forgotten)"
        )
        if not state.is_frozen:
            log.info("The network was trained on what is forgotten, and its weights stay as they are.")
        return self

    def rename(self, old: str, new: str, merge: bool = False) -> Self:
        """Give a class another name. With `merge` that may be another class's, which then takes its images."""
        with self._changing:
            label, names = self._label(old), self._learned().names
            (name,) = match_names([as_name(new)], set(self.classes) - {names[label]}, self.folder).values()
            if name == names[label]:
                return self
            if name not in names:
                self._rename(label, name)
            elif merge:
                labels = self._state.index.labels
                self._edit(self._copy(), np.where(labels == label, names.index(name), labels))
            else:
                raise UserError(f"{self.folder} has a class {name!r} already; --merge (merge=True) makes the two one")
        self._log_saved()
        return self

    def calibrate(self) -> Self:
        """Fit the probabilities and the known threshold now, and save them, so that no later process waits for that."""
        with self._changing:
            state, head = self._learned(), self.head
            assert state.manifest
            if head not in state.manifest.calibration and (found := validation.calibration(state, head)):
                with self._claimed():
                    state.save_manifest(calibration=state.manifest.calibration | {head: found})
        return self

    def save(self, folder: str | os.PathLike) -> None:
        """Write a copy to a new or empty folder, as a backup. The model's own folder is always up to date."""
        with self._changing:
            manifest = self._learned().manifest
            assert manifest
            if Path(folder).resolve() == self.folder.resolve():
                model_folder.check_unchanged(self.folder, manifest)
            else:
                model_folder.copy(self.folder, manifest, Path(folder))

    def reload(self) -> bool:
        """Take up what another process has saved since, and say whether there was anything."""
        with self._changing:
            old = self._state
            if old.manifest is None and not model_folder.holds_model(self.folder):
                return False
            manifest = model_folder.read_manifest(self.folder)
            if manifest.is_same_model(old.manifest):
                old.calibrations |= manifest.calibration
                return False
            saved = model_folder.read(self.folder)
            settings, _ = self._request.saved_settings(self.folder, saved.manifest)
            keys = [each.model_dump(include=BACKBONE_KEYS) for each in (settings, old.learner.settings)]
            self._state = _restored(saved, settings, old.machine, old.learner.backbone if keys[0] == keys[1] else None)
            return True

    def _head_of(self, state: ModelState) -> str:
        heads = state.pipeline.heads
        return next(name for name in (self._head, *BEST_HEADS, *heads) if name is not None and name in heads)

    def _learned(self) -> ModelState:
        state = self._state
        if state.manifest is None:
            raise UserError(f"{self.folder} has learned nothing yet")
        return state

    def _label(self, given: Any) -> int:
        names, name = self._state.names, as_name(given)
        for spelling in (name, class_name(name)):
            if spelling in names:
                return names.index(spelling)
        raise UserError(f"{self.folder} has no class {name!r}{suggest(name, self.classes)}")

    def _copy(self) -> ModelState:
        with torch.inference_mode(False):
            return self._state.copy()

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        manifest = self._state.manifest
        if manifest and manifest.run and len(manifest.task_sizes) < manifest.planned_tasks:
            raise UserError(f"{self.folder} is the model of an unfinished run; finish that first, with --resume")
        model_folder.check_unchanged(self.folder, manifest)  # before the lock makes a folder where the model was
        with claimed(self.folder):
            model_folder.check_unchanged(self.folder, manifest)
            yield

    def _edit(
        self,
        state: ModelState,
        labels: np.ndarray,
        photos: Mapping[int, ImageSource] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        with self._claimed(), _own_random_numbers(state.machine), torch.inference_mode(False), torch.enable_grad():
            edit = Edit(state, photos or {})
            edit.apply(labels, names)
            may_store = self._request.keep_images or (state.manifest is not None and state.manifest.holds_images)
            if state.pipeline.stored_images() and not may_store:
                raise needs_images(state.learner.settings.model_name)
            state.save(edit.images)
            edit.close()
            self._state = state

    def _rename(self, label: int, name: str) -> None:
        state = copy.copy(self._state)
        state.names = [*state.names[:label], name, *state.names[label + 1 :]]
        with self._claimed():
            state.save_manifest(classes=state.classes, run=None)
            self._state = state

    def _warn_of(self, update: LabelUpdate, state: ModelState) -> None:
        learner = state.learner
        if len(update.names) == 1 and isinstance(learner.settings, TrainingSettings) and not learner.stored_images():
            log.warning("A method trains by telling a call's new classes apart, and this call has only one.")
        gains = (update.labels != state.index.labels) & np.isin(update.labels, state.labels)
        if gains.any() and self.head == learner.settings.own_head and not learner.remembers:
            log.warning(
                f"{self.head} learns only by training, so more images of known classes change only other heads."
            )

    def _log_saved(self, of_classes: str = "", of_images: str = "") -> None:
        state = self._state
        log.info(
            f"Saved {self.folder}. Classes: {len(state.classes)}{of_classes}. "
            f"Images: {len(state.index.ids)}{of_images}. It predicts with {self.head}."
        )
        state.log_stored_images()


def _restored(
    saved: model_folder.Saved, settings: Settings, machine: Machine, backbone: Extractor | None = None
) -> ModelState:
    with _own_random_numbers(machine):
        backbone = backbone or factory.make_backbone(settings, machine, crop=True)
        state = ModelState(saved.folder, settings, backbone, machine, saved.manifest.planned_tasks)
        state.restore(saved)
    state.pipeline.heads = {name: head for name, head in state.pipeline.heads.items() if head.has_state}
    if not state.pipeline.heads:
        raise UserError(f"{saved.folder} holds no head, as those of its run have no state and restore")
    return state


@contextmanager
def _own_random_numbers(machine: Machine) -> Iterator[None]:
    """Building and training a learner seeds PyTorch, which is the caller's to do."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if machine.device.type == "cuda" else []):
        yield


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)
