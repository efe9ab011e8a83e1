"""What the folders of one level are: classes, splits, or a wrapper. Their shape decides, and their names are hints.

A class holds images, and a split holds classes. Where the shape allows two readings, the error says what to give.
"""

import re
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field, replace

from hcsoinn.utils.data.class_names import checked_name, name_key
from hcsoinn.utils.data.folders import Classes, Folder, others_notice
from hcsoinn.utils.data.splits import is_plain_split, is_plain_test, is_store, split_name
from hcsoinn.utils.errors import UserError, first_few

type Known = Set[str]  # the `name_key` of each class that a model has


@dataclass
class Labelled:
    train: Classes
    test: Classes | None = None
    notices: list[str] = field(default_factory=list)  # for the user, once this reading is the chosen one


class Unlabelled(UserError):
    """Images that nothing gives a class."""

    @classmethod
    def images_in(cls, folder: Folder) -> Unlabelled:
        expected = folder.path / "<class>" / "<image>.jpg"
        return cls(f"{folder.path}: no class folders with images; expected {expected}, or a CSV of path,label")


def class_folders(folder: Folder) -> Labelled:
    """Each sub-folder as a class, with no questions asked."""
    if not folder.children:
        raise Unlabelled.images_in(folder)
    found = Labelled({})
    for child in folder.children:
        found.train.setdefault(checked_name(child.name, folder.path), []).extend(child.images)
    if folder.bare:
        found.notices.append(f"{first_few(each.path for each in folder.bare)} holds no images, and is left out")
    if others := [path for child in folder.children + folder.bare for each in child.walk() for path in each.others]:
        found.notices.append(others_notice(others))
    if folder.own:
        found.notices.append(loose_notice(folder))
    return found


def loose_notice(folder: Folder) -> str:
    return f"Images in no class folder are left out: {len(folder.own)}, such as {folder.own[0]}"


def find_splits(folder: Folder, known: Known) -> tuple[Folder, list[Folder]] | None:
    """The training split and the test splits, the preferred one first. None if these folders are not splits."""
    named = {child.name: split for child in folder.children if (split := split_name(child.name))}
    candidates = [child for child in folder.children if child.name in named and not _is_known(child, known)]
    candidates.sort(key=lambda child: named[child.name])
    trains = [child for child in candidates if named[child.name].is_train]
    tests = [child for child in candidates if not named[child.name].is_train]
    for train in trains:
        rest = named[train.name].rest
        paired = [test for test in tests if named[test.name].rest in (rest, ())]
        if not paired and train.is_nested:  # as Training_Fruit beside Test_Pictures
            paired = [test for test in tests if _keys(test) & _keys(train)]
        rivals = [other for other in trains if named[other.name].rest == rest]
        if train.is_nested:
            are_splits = bool(paired) or (not rest and len(rivals) == len(folder.children))
        else:  # among many classes, two may be called train and test
            are_splits = bool(paired) and 2 * len(rivals + paired) >= len(folder.children)
        if are_splits and len(rivals) > 1 and train.name.lower() != "train":
            raise UserError(f"{folder.path}: {_names(rivals)} all hold training images; give one, as {train.path}")
        if are_splits:
            return train, paired

    for test in tests:  # class folders, with their test images in a folder beside them
        rest_of = replace(folder, children=[child for child in folder.children if child is not test])
        if test.is_nested and _keys(test) & _keys(rest_of):
            return rest_of, [test]
    return None


def is_wrapper(only: Folder, parent: Folder, known: Known) -> bool:
    """Whether a folder that has no other beside it is sure not to be a class."""
    if _is_known(only, known):
        return False
    if only.name == parent.name and (only.is_nested or split_name(only.name)):  # an archive unpacked into its name
        return True
    if is_store(only.name) or find_splits(only, known):
        return True
    if is_plain_split(only.name):  # test images are used only where the user asks for them
        return not is_plain_test(only.name) or split_name(parent.name) is not None
    if not only.is_nested:
        return False
    inner, *more = only.children
    return bool(_keys(only) & known) or (not more and inner.is_nested and is_wrapper(inner, only, known))


def read_classes(folder: Folder, known: Known, in_split: bool) -> Labelled:
    """The sub-folders as classes, unless something says that they may not be."""
    unknown = [child for child in folder.children if not _is_known(child, known)]
    if by_class := _splits_within_classes(folder):
        return by_class
    for child in unknown:
        _check_class(child, folder, known, in_split)
    for child in folder.children:
        for inner in child.walk():
            if inner is not child and is_plain_test(inner.name) and inner.images:
                remedy = f"rename it, or give {inner.path.parent}"
                raise UserError(f"{folder.path}: {inner.path} may hold test images, within a class; {remedy}")
    if not in_split:
        _check_not_parallel(unknown, folder)
        _check_no_wrapper_among(unknown, folder)
    found = class_folders(folder)
    if not in_split and (named := [child for child in unknown if is_plain_split(child.name)]):
        found.notices.append(f"Taken as a class, since it holds images as the others do: {_names(named)}")
    if nested := [child for child in unknown if child.is_nested and len(child.children) > 1]:
        example = f"{nested[0].name} has {_names(nested[0].children)}"
        found.notices.append(f"Sub-folders belong to the class above them, and are no classes themselves: {example}")
    return found


def _check_class(child: Folder, folder: Folder, known: Known, in_split: bool) -> None:
    if is_store(child.name) and child.is_nested:
        raise UserError(f"{folder.path}: {child.name} is not a class; give {child.path}, or a CSV of path,label")
    if child.name.lower() == "images":
        raise Unlabelled(f"{folder.path}: {child.name} is not a class; expected a CSV of path,label for its images")
    if not child.is_nested and all(is_plain_split(each.name) for each in folder.children):
        raise Unlabelled.images_in(child)
    if not in_split:
        _check_not_split(child, folder)
    if child.is_nested and (len(folder.children) == 1 or _keys(child) & known):
        raise UserError(
            f"{folder.path}: {child.name} may be one class, or hold the classes {_names(child.children)}; "
            f"give {child.path} for those, or move the images of one class out of its sub-folders"
        )


def _check_not_split(child: Folder, folder: Folder) -> None:
    """A folder with a split's name is a class only if it holds its images directly, as some other class does."""
    if not (split := split_name(child.name)):
        return
    others = [other for other in folder.children if other is not child]
    twins = [other for other in others if _keys(other) & _keys(child)]
    if not split.is_plain:  # as seg_train beside seg_pred
        is_akin = any(split.rest[0] in other.name.lower() for other in others)
        instead = child if child.is_nested and (is_akin or _keys(child) == {name_key(child.name)}) else None
    elif not child.is_nested:
        beside = [other for other in others if not is_plain_split(other.name)]
        instead = beside[0] if all(other.is_nested for other in beside) else None
    elif twins and split.is_train:
        remedy = f"name it test, or give {child.path}"
        raise UserError(f"{folder.path}: {twins[0].name} may be a class or a split; {remedy}")
    else:
        instead = twins[0] if twins else child
    if instead:
        raise UserError(f"{folder.path}: {child.name} may be a class or a split; rename it, or give {instead.path}")


def _check_not_parallel(children: list[Folder], folder: Folder) -> None:
    """Splits, domains and versions each repeat the classes. Classes may repeat a few names too, such as dates."""
    nested = [child for child in children if child.is_nested]
    counts = Counter(key for child in nested for key in _keys(child))
    repeated = {key for key, count in counts.items() if count > 1}
    parallel = [child for child in nested if _keys(child) & repeated]
    if len(repeated) < 2 or 2 * len(parallel) <= len(folder.children):
        return
    are_batches = are_numbered(repeated) and "0" not in repeated  # numbered classes start at 0
    if len(repeated) >= len(parallel) and not are_batches:
        raise UserError(
            f"{folder.path}: {_names(parallel)} each hold {first_few(sorted(repeated))}, so either may be the classes; "
            f"give one, as {parallel[0].path}, or move them into a folder named train if they are the classes"
        )


def _check_no_wrapper_among(children: list[Folder], folder: Folder) -> None:
    """A wrapper may have a few previews beside it. Then all the rest is no larger than one of its classes."""
    for child in children:
        inner = {each.name for each in child.children}
        if child.is_nested and len(inner) > max(2, len(folder.children)) and not are_numbered(inner):
            beside = sum(len(other.images) for other in folder.children if other is not child)
            if beside <= max(len(each.images) for each in child.children):
                raise UserError(
                    f"{folder.path}: {child.name} may be a class, or hold the classes {_names(child.children)}; "
                    f"give {child.path} for those, or move it and the other classes into a folder named train"
                )


def are_numbered(names: Set[str]) -> bool:
    """Whether names differ only in their numbers, as parts, folds and dates do."""
    return len({re.sub(r"\d+", "0", name) for name in names}) == 1


def _splits_within_classes(folder: Folder) -> Labelled | None:
    """The reading of `<class>/train/` beside `<class>/test/`, if every class is like that."""
    train: Classes = {}
    test: Classes = {}
    for child in folder.children:
        own, held_out = find_splits(child, frozenset()) or (child, [])
        if not held_out or child.own or own.children or len(child.children) != 1 + len(held_out):
            return None
        name = checked_name(child.name, folder.path)
        train.setdefault(name, []).extend(own.images)
        test.setdefault(name, []).extend(held_out[0].images)
    return Labelled(train, test) if train else None


def _is_known(folder: Folder, known: Known) -> bool:
    """A folder of known classes is none itself, even if the model has a class of its name."""
    return name_key(folder.name) in known and not (folder.is_nested and _keys(folder) & known)


def _keys(folder: Folder) -> set[str]:
    return {name_key(child.name) for child in folder.children}


def _names(folders: list[Folder]) -> str:
    return first_few(folder.name for folder in folders)
