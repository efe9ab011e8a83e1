"""Feature files: an `.npz` with `train_features`, `train_labels`, `test_features` and `test_labels`."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.errors import UserError, first_line

KEYS = ("train_features", "train_labels", "test_features", "test_labels")


def read_features(path: Path) -> Dataset:
    """Labels are numbers or text. If the file has `class_names`, they are positions in it."""
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw) as file:
            arrays = {key: file[key] for key in (*KEYS, "class_names") if key in file}
    except (BadZipFile, ValueError, EOFError) as error:
        raise UserError(f"{path}: not a readable .npz of plain arrays ({first_line(error)})") from None
    if missing := [key for key in KEYS if key not in arrays]:
        raise UserError(f"{path}: lacks {', '.join(missing)}")

    classes = np.unique(arrays["train_labels"])
    train, test = (_split(path, name, arrays, classes) for name in ("train", "test"))
    if train.items.shape[1] != test.items.shape[1]:
        raise UserError(f"{path}: train_features are {train.items.shape[1]} wide, test_features {test.items.shape[1]}")
    if "class_names" in arrays:
        if classes.dtype.kind not in "iu" or classes[0] < 0 or classes[-1] >= len(arrays["class_names"]):
            raise UserError(f"{path}: with class_names, the labels must be positions in it")
        classes = arrays["class_names"][classes]
    return Dataset(train, test, classes.astype(str).tolist())


def _split(path: Path, name: str, arrays: dict[str, np.ndarray], classes: np.ndarray) -> Split:
    features, labels = arrays[f"{name}_features"], arrays[f"{name}_labels"]
    if (
        features.ndim != 2
        or features.dtype.kind not in "fiu"
        or not features.size
        or labels.shape != features.shape[:1]
    ):
        shapes = f"{features.dtype} {list(features.shape)} and {list(labels.shape)}"
        raise UserError(f"{path}: {name}_features must be numbers [n, width] and {name}_labels [n], got {shapes}")
    features = features.astype(np.float32, copy=False)
    if (bad := np.flatnonzero(~np.isfinite(features).all(1) | ~features.any(1))).size:
        raise UserError(f"{path}: row {bad[0]} of {name}_features is all zero, or holds NaN or infinity")
    if (strangers := labels[~np.isin(labels, classes)]).size:
        raise UserError(f"{path}: {name}_labels has {strangers[0].item()!r}, which is no class of train_labels")
    return Split(features, np.searchsorted(classes, labels), torch.from_numpy)
