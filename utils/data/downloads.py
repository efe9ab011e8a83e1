"""A folder as it was downloaded: down through its wrappers and splits, by its folders or by the lists beside them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hcsoinn.utils.data.class_names import name_key
from hcsoinn.utils.data.folders import Classes, Folder
from hcsoinn.utils.data.label_file import read_label_file
from hcsoinn.utils.data.label_search import ImageIndex, find_lists, sample
from hcsoinn.utils.data.layouts import (
    Known,
    Labelled,
    Unlabelled,
    are_numbered,
    class_folders,
    find_splits,
    is_wrapper,
    loose_notice,
    read_classes,
)
from hcsoinn.utils.data.splits import TEST_NAMES, TRAIN_NAMES, split_name
from hcsoinn.utils.errors import UserError, first_few


def read_folder(folder: Folder, classes: Iterable[str]) -> Labelled:
    """`classes` are those that a model already has."""
    return _read(folder, {name_key(name) for name in classes}, in_split=False)


def _read(folder: Folder, known: Known, in_split: bool) -> Labelled:
    """One level, by its folders and by its lists. Where both can be read, they must not contradict each other."""
    index = ImageIndex(folder.path, folder)
    if not (lists := find_lists(folder, index)):
        return _by_folders(folder, known, in_split)
    try:
        by_folders = _by_folders(folder, known, in_split)
    except UserError:
        return _by_lists(lists, folder, index)
    try:
        by_lists = _by_lists(lists, folder, index)
    except UserError:
        if _need_their_lists(by_folders, folder, lists):
            raise
        by_folders.notices.append(f"The folders give the classes, and not {first_few(lists)}")
        return by_folders

    folder_of = _labels(by_folders.train)
    pairs = {(label, folder_of[path]) for path, label in _labels(by_lists.train).items() if path in folder_of}
    labels, folders = {label for label, _ in pairs}, {name for _, name in pairs}
    if len(pairs) > len(labels):
        raise UserError(f"{lists[0]} and the folders beside it give different classes; give that file, or move it away")
    is_finer = len(labels) > len(folders) or (len(by_folders.train) == 1 and labels != folders)
    holds_out = any(path in folder_of for path in _labels(by_lists.test or {}))
    return by_lists if is_finer or holds_out else by_folders


def _need_their_lists(found: Labelled, folder: Folder, lists: list[Path]) -> bool:
    """Whether lists that cannot be read may hold the true classes, or set test images apart."""
    if found.test:
        return False
    names = {child.name for child in folder.children}
    cells = {cell.strip() for path in lists for cell in re.split(r'[,;\t"/\\\n]', sample(path))}
    are_parts = are_numbered(names) and not names & cells  # as part_1 and part_2, of which the list knows nothing
    has_splits = any(split_name(path.stem) for path in lists) or bool({*TRAIN_NAMES, *TEST_NAMES} & cells - names)
    return len(names) == 1 or are_parts or has_splits


def _by_folders(folder: Folder, known: Known, in_split: bool) -> Labelled:
    if splits := find_splits(folder, known):
        return _by_splits(folder, *splits, known)
    if len(folder.children) == 1:
        (only,) = folder.children
        if len(folder.own) < len(only.images) and (is_wrapper(only, folder, known) or _is_listed(only)):
            found = _read(only, known, in_split)
            if folder.own:
                found.notices.append(loose_notice(folder))
            return found
    return read_classes(folder, known, in_split)


def _is_listed(folder: Folder) -> bool:
    """Whether a list in a folder labels its images, or at least names those in its sub-folders."""
    return any(folder.children or path.suffix != ".txt" for path in find_lists(folder, ImageIndex(folder.path, folder)))


def _by_splits(folder: Folder, train: Folder, tests: list[Folder], known: Known) -> Labelled:
    if tests and len(train.children) == 1 and name_key((only := train.children[0]).name) not in known:
        # Nobody splits a single class, so the folders in this one are the classes.
        known = {*known, *(name_key(child.name) for child in only.children if only.is_nested)}
    found = _read(train, known, in_split=True)
    used = [train, *train.children]
    for test in tests:
        if found.test is None:
            used.append(test)
            try:
                held_out = _read_test(test, {name_key(name) for name in found.train})
                found.test, found.notices = held_out.train, found.notices + held_out.notices
            except Unlabelled:
                found.notices.append(f"{test.path} has no labels that can be read, and is left out")
    paths = {each.path for each in used}
    if unused := [child.path for child in folder.children if child.path not in paths]:
        found.notices.append(f"Beside the splits that are used, these are left out: {first_few(unused, 10)}")
    if folder.own and train.path != folder.path:
        found.notices.append(loose_notice(folder))
    return found


def _read_test(folder: Folder, classes: Known) -> Labelled:
    """The training classes say where the classes of a test split are."""
    if any(name_key(child.name) in classes for child in folder.children) and not folder.others:
        return class_folders(folder)
    if len(folder.children) == 1 and folder.children[0].name.lower() == "unknown" and "unknown" not in classes:
        raise Unlabelled.images_in(folder)  # a loader that needs a class folder was given this one
    try:
        return _read(folder, classes, in_split=True)
    except UserError:
        if not any(name_key(each.name) in classes for each in folder.walk()) and len(folder.children) < 2:
            raise Unlabelled.images_in(folder) from None
        raise


def _by_lists(lists: list[Path], folder: Folder, index: ImageIndex) -> Labelled:
    """The list of the training images, or else the only one that names no split, and the list of the test images."""
    read: dict[Path, tuple[Classes, Classes | None]] = {}
    faults: dict[Path, UserError] = {}
    for path in lists:
        try:
            read[path] = read_label_file(path, index)
        except UserError as error:
            faults[path] = error
    named = {path: split for path in lists if (split := split_name(path.stem))}
    ranked = sorted(named, key=named.__getitem__)
    trains = [path for path in ranked if named[path].is_train]
    tests = [path for path in ranked if not named[path].is_train]
    wholes = [path for path in read if path not in named]
    if len(lists) == 1 and split_name(folder.name):  # the folder says which split this is
        trains, tests, wholes = lists, [], []

    if chosen := next((path for path in trains if path in read), None):
        used = [chosen]
    elif len(wholes) == 1:
        used = wholes
    elif wholes:
        raise UserError(f"{folder.path}: {first_few(path.name for path in wholes)} each label its images; give one")
    else:
        alone = UserError(f"{folder.path}: {lists[0].name} lists only test images; give that file to use them")
        raise next((faults[path] for path in trains + lists if path in faults), alone)

    found = Labelled(*read[used[0]])
    if found.test is None and (chosen := next((path for path in tests if path in read), None)):
        found.test = read[chosen][0]
        used.append(chosen)
    if found.test is None and trains and used[0] not in trains:
        raise faults[trains[0]]  # it says which images are for training, and cannot be read
    held_out = _labels(found.test or {})
    for images in found.train.values():  # a list of all the images has the test images too
        images[:] = [path for path in images if os.path.abspath(path) not in held_out]
    found.train = {name: images for name, images in found.train.items() if images}
    if not found.train:
        raise UserError(f"{used[0]}: every image in it is also in {used[-1].name}")

    found.notices.append(f"The labels are those of {' and '.join(map(str, used))}")
    listed = _labels(found.train) | held_out
    if unlisted := [path for path in folder.images if os.path.abspath(path) not in listed]:
        found.notices.append(f"Images that are not listed there are left out: {len(unlisted)}, such as {unlisted[0]}")
    return found


def _labels(classes: Classes) -> dict[str, str]:
    """The class of each image, by a path that is the same however a list spelled it."""
    return {os.path.abspath(path): name for name, images in classes.items() for path in images}
