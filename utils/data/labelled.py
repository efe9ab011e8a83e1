"""Labelled images as people have them: split or not, in folders or listed in a CSV. Classes match by name."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from hcsoinn.utils.data.class_names import match_names
from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.data.downloads import read_folder
from hcsoinn.utils.data.folders import Classes, Folder
from hcsoinn.utils.data.images import check_images, fingerprint, open_image
from hcsoinn.utils.data.label_file import is_label_file, read_label_file
from hcsoinn.utils.data.layouts import Labelled
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.report.log import log

TEST_SHARE = 0.2  # of each class, where the images come unsplit


def read_labelled(source: Path, known: Iterable[str] = ()) -> tuple[Classes, Classes | None]:
    """The training classes, and the test classes if the source sets any apart.

    `known` are the classes that a model already has. They keep their spelling, and tell a class from a wrapper.
    """
    known = list(known)
    if not source.exists():
        raise UserError(f"{source} does not exist")
    if source.is_dir():
        found = read_folder(Folder.scan(source), known)
    elif is_label_file(source):
        found = Labelled(*read_label_file(source))
    else:
        raise UserError(f"{source}: expected a folder of <class>/<image>.jpg, or a CSV of path,label")
    names = match_names([*found.train, *(found.test or ())], known, source)
    for notice in found.notices:
        log.warning(notice)
    return _renamed(found.train, names), _renamed(found.test, names) if found.test else None


def _renamed(classes: Classes, names: dict[str, str]) -> Classes:
    merged: Classes = {}
    for name, images in classes.items():
        merged.setdefault(names[name], []).extend(images)
    return merged


def read_dataset(source: Path) -> Dataset:
    """The user's own images, each checked. No test image is a copy of a training image."""
    train, test = read_labelled(source)
    paths = [path for classes in (train, test or {}) for images in classes.values() for path in images]
    check_images(paths)
    content = {path: fingerprint(path) for path in paths}
    if test is None:
        firsts = {content[path]: path for path in reversed(paths)}
        train, test = hold_out(_without(train, [path for path in paths if firsts[content[path]] != path], "other"))
        log.info(f"{source} has no test split, so {TEST_SHARE:.0%} of each class is held out")
    else:
        learned = {content[path] for images in train.values() for path in images}
        copies = [path for images in test.values() for path in images if content[path] in learned]
        if not (test := _without(test, copies, "training")):
            raise UserError(f"{source}: every test image is a copy of a training image")
    return as_dataset(source, train, test, open_image)


def _without(classes: Classes, copies: list[str], kind: str) -> Classes:
    if copies:
        log.warning(f"Copies of {kind} images are left out: {len(copies)}, such as {copies[0]}")
    gone = set(copies)
    return {name: kept for name, images in classes.items() if (kept := [path for path in images if path not in gone])}


def as_dataset(source: Path, train: Classes, test: Classes, open_image: Callable[[str], Image.Image]) -> Dataset:
    """A class may have no test images."""
    if not test:
        raise UserError(f"{source}: every class has a single image, so none is left to test on")
    if strangers := [name for name in test if name not in train]:
        raise UserError(f"{source}: test images but no training images for {first_few(map(repr, strangers))}")
    return Dataset(as_split(train, list(train), open_image), as_split(test, list(train), open_image), list(train))


def hold_out(classes: Classes) -> tuple[Classes, Classes]:
    """A stratified split that is the same for every run and seed. A class of two images gives one to each side."""
    train, test = {}, {}
    for name, images in classes.items():
        count = max(round(TEST_SHARE * len(images)), min(1, len(images) - 1))
        order = np.random.RandomState(0).permutation(len(images))  # the legacy generator never changes its numbers
        train[name] = [images[index] for index in sorted(order[count:])]
        if count:
            test[name] = [images[index] for index in sorted(order[:count])]
    return train, test


def as_split(classes: Classes, names: Sequence[str], open_image: Callable[[str], Image.Image]) -> Split:
    """A label is the position of a class in `names`."""
    label_of = {name: label for label, name in enumerate(names)}
    paths = [path for images in classes.values() for path in images]
    labels = [label_of[name] for name, images in classes.items() for _ in images]
    return Split(np.array(paths, dtype=object), np.array(labels, dtype=np.int64), open_image)
