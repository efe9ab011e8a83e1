"""What a call of `learn` or `forget` means for a model: which images are new, which are known, and which have moved."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from hcsoinn.models.saved.predictor import as_collection
from hcsoinn.utils.data.class_names import match_names
from hcsoinn.utils.data.folders import Search
from hcsoinn.utils.data.images import (
    ImageSource,
    check_images,
    fingerprint,
    image_name,
    in_threads,
    reusable,
)
from hcsoinn.utils.data.labelled import read_labelled
from hcsoinn.utils.data.sample_index import FORGOTTEN, SampleIndex, path_of
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.report.log import log

type Example = tuple[int, ImageSource]  # a label and an image


def read_examples(source: Path, known: list[str]) -> tuple[list[ImageSource], list[str]]:
    """The training images of a folder or a label file, and the class of each."""
    classes, held_out = read_labelled(source, known)
    if held_out:
        log.info(f"{source} is split: its training images are learned, and its test images left for `evaluate`")
    log.info(f"Classes in {source}: {first_few(classes, 10)}")
    return [path for paths in classes.values() for path in paths], [name for name in classes for _ in classes[name]]


def as_examples(images: Any, labels: Any, known: list[str]) -> tuple[list[ImageSource], list[str]]:
    """From the arguments of `Model.learn`."""
    if labels is None:
        if not isinstance(images, str | os.PathLike):
            raise UserError("learn takes images with their labels, or the path of a folder or a label file")
        return read_examples(Path(images), known)
    sources = [reusable(image) for image in as_collection(images)]
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    is_one_label = isinstance(labels, str | bytes) or not isinstance(labels, Iterable)
    names = [as_name(labels)] * len(sources) if is_one_label else [*map(as_name, labels)]
    if len(names) != len(sources) or not sources:
        raise UserError(f"learn needs images, with one label for each; got {len(sources)} and {len(names)} labels")
    matches = match_names(names, known, "labels")
    return sources, [matches[name] for name in names]


def as_name(label: Any) -> str:
    label = label.tolist() if hasattr(label, "tolist") else label
    if not isinstance(label, str | Integral):
        raise UserError(f"a class is named by text or a whole number, got {type(label).__name__}")
    return str(label)


@dataclass
class LabelUpdate:
    """Images are known by their content. Each that a call names ends up in the classes that the call gives it."""

    labels: np.ndarray  # of every id, as they are to be
    photos: dict[int, ImageSource]  # the call's images by id
    names: list[str]  # of the new classes
    added: int = 0
    moved: int = 0
    found: int = 0  # known images that were no longer where the model had noted them

    @classmethod
    def plan(
        cls, index: SampleIndex, known: list[str | None], images: list[ImageSource], names: list[str]
    ) -> LabelUpdate:
        """Enter the new images in the index, as not learned yet."""
        label_of = {name: label for label, name in enumerate(known) if name is not None}
        new_names = [name for name in dict.fromkeys(names) if name not in label_of]
        label_of |= {name: label for label, name in enumerate(new_names, start=len(known))}
        given: dict[bytes, list[Example]] = defaultdict(list)  # the copies of each content
        for content, name, image in zip(_fingerprints(images), names, images, strict=True):
            given[content].append((label_of[name], image))
        _log_ambiguous(given.values())
        learned = defaultdict(list)
        for id_ in index.ids.tolist():
            if index.fingerprints[id_] in given:
                learned[index.fingerprints[id_]].append(id_)

        update, new = cls(index.labels.copy(), {}, new_names), []
        for content, copies in given.items():
            new += [(content, *copy) for copy in update._place(index, learned[content], copies)]
        if new:
            contents, labels, sources = zip(*new, strict=True)
            check_images(sources)
            update.photos |= dict(enumerate(sources, start=len(index)))
            update.labels, update.added = np.concatenate([update.labels, labels]), len(new)
            index.add(contents, np.full(len(new), FORGOTTEN), sources)
        return update

    def _place(self, index: SampleIndex, ids: list[int], copies: list[Example]) -> list[Example]:
        """Match the learned ids of one content with the call's copies of it, and return the copies that are new."""
        if not ids:
            return copies
        left, wanted, present = list(copies), {label for label, _ in copies}, set(index.labels[ids].tolist())
        for id_ in sorted(ids, key=lambda id_: index.labels[id_] not in wanted):  # those that stay choose first
            old = int(index.labels[id_])
            row = next((row for row, (label, _) in enumerate(left) if label == old or old not in wanted), None)
            if row is None:
                label, image = old if old in wanted else FORGOTTEN, copies[0][1]
            else:
                label, image = left.pop(row)
            self.labels[id_], self.photos[id_] = label, image
            self.moved += label != old
            path = path_of(image)
            if path and path != index.paths[id_] and (label != old or not os.path.exists(index.paths[id_])):
                index.paths[id_] = path
                self.found += 1
        return [copy for copy in left if copy[0] not in present]


def find_learned(index: SampleIndex, images: Iterable[Any], folder: Path) -> np.ndarray:
    """The ids of images to forget. Each is found by its content, or else by the name under which it was learned."""
    by_content, by_name = defaultdict(list), defaultdict(list)
    for id_ in index.ids.tolist():
        by_content[index.fingerprints[id_]].append(id_)
        by_name[index.name(id_)].append(id_)

    def find(image: Any) -> list[int]:
        if not (path := path_of(image)):
            opened_from = getattr(image, "filename", "")  # a PIL image has other bytes than its file
            return by_content.get(fingerprint(image)) or (find(opened_from) if opened_from else [])
        if not os.fspath(image):  # as from an unset variable; it would stand for the whole working folder
            raise UserError("forget was given an empty path, so nothing was forgotten")
        if os.path.isfile(path):  # a file that was edited in place may have been learned twice
            return by_content.get(fingerprint(path), []) + by_name.get(path, [])
        inside = os.path.join(path, "")
        ids = [id_ for name, own in by_name.items() if name in (image, path) or name.startswith(inside) for id_ in own]
        files = Search().images(path) if os.path.isdir(path) else ()
        return ids + [id_ for file in files for id_ in by_content.get(fingerprint(file), [])]

    found = [(image, find(image)) for image in images]
    if strangers := [image_name(image) for image, ids in found if not ids]:
        raise UserError(f"{folder} has not learned {first_few(strangers)}, so nothing was forgotten")
    # Copies go with an image, in whatever class they are.
    ids = [duplicate for _, own in found for id_ in own for duplicate in by_content[index.fingerprints[id_]]]
    return np.unique(np.array(ids, dtype=np.int64))


def _fingerprints(images: list[ImageSource]) -> list[bytes]:
    try:
        return list(in_threads(fingerprint, images))
    except UserError:
        check_images(images)  # it counts every such file, and not only the first
        raise


def _log_ambiguous(contents: Iterable[list[Example]]) -> None:
    by_label = (list(dict(copies).values()) for copies in contents)
    if ambiguous := [images for images in by_label if len(images) > 1]:
        first, second = map(image_name, ambiguous[0][:2])
        log.warning(f"Images that are learned in two classes: {len(ambiguous)}. {second} is a copy of {first}")
