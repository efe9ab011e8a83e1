"""How a data set is cut into tasks: PILOT's class order and task sizes."""

from dataclasses import dataclass, replace

import numpy as np

from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.errors import UserError


@dataclass(frozen=True)
class TaskData:
    """What one task brings, and what is tested after it. None of these follows from another."""

    classes: range  # the new labels; all lower ones are known
    train_ids: np.ndarray  # of new classes or known ones
    test_ids: np.ndarray
    test_groups: np.ndarray  # for each test image, the task that it counts for in the accuracy matrix


def class_incremental(data: Dataset, tasks: list[range]) -> list[TaskData]:
    """A task brings every training image of its new classes, and all classes so far are tested after it."""
    groups = task_of(data.test.labels, tasks)
    tested = [data.test.ids_of(range(classes.stop)) for classes in tasks]
    return [TaskData(own, data.train.ids_of(own), ids, groups[ids]) for own, ids in zip(tasks, tested, strict=True)]


def task_of(labels: np.ndarray, tasks: list[range]) -> np.ndarray:
    """The task in which each label was new."""
    return np.searchsorted([classes.stop for classes in tasks], labels, side="right")


def class_order(n_classes: int, seed: int, shuffle: bool) -> np.ndarray:
    """The published orders come from NumPy's legacy generator; `default_rng` gives others."""
    return np.random.RandomState(seed).permutation(n_classes) if shuffle else np.arange(n_classes)


def split_classes(n_classes: int, init_cls: int, increment: int) -> list[range]:
    """The classes of each task: `init_cls`, then `increment` at a time, and any remainder as a task of its own."""
    if init_cls > n_classes:
        raise UserError(f"init_cls: the first task takes {init_cls} classes, but there are only {n_classes}")
    starts = [0, *range(init_cls, n_classes, increment)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], n_classes], strict=True)]


def arrange(
    data: Dataset, order: np.ndarray, train_per_class: int | None = None, test_per_class: int | None = None
) -> Dataset:
    """Class order[i] becomes class i, and the others go. Samples come class by class, in source order within one."""

    def arranged(split: Split, limit: int | None) -> Split:
        by_class = np.argsort(split.labels, kind="stable")
        bounds = np.searchsorted(split.labels[by_class], np.arange(len(data.class_names) + 1))
        members = [_spread(by_class[bounds[label] : bounds[label + 1]], limit) for label in order]
        labels = np.repeat(np.arange(len(order)), [len(ids) for ids in members])
        return replace(split.take(np.concatenate(members)), labels=labels)

    names = [data.class_names[label] for label in order]
    return Dataset(arranged(data.train, train_per_class), arranged(data.test, test_per_class), names)


def _spread(ids: np.ndarray, limit: int | None) -> np.ndarray:
    """At most `limit` ids, evenly spaced, since neighbouring files are often near-copies."""
    return ids if limit is None or len(ids) <= limit else ids[np.arange(limit) * len(ids) // limit]
