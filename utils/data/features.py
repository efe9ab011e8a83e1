"""Feature files: an `.npz` with `train_features`, `train_labels`, `test_features` and `test_labels`."""

import math
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch
from numpy.lib import format as npy

from hcsoinn.utils.data.class_names import checked_name
from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.errors import UserError, first_few, first_line

KEYS = ("train_features", "train_labels", "test_features", "test_labels")
MAX_WIDTH = 65_536
MAX_CLASSES = 100_000
MAX_BYTES = 16 << 30  # of all arrays in memory; ImageNet's features at width 2,048 take 11 GB
MAX_EXPANSION = 100  # of a compressed file, beyond its first 256 MiB; real features hardly compress
MAX_VALUE = 1e15  # a sum of squares must stay within float32


def read_features(path: Path) -> Dataset:
    """Labels are numbers or text. If the file has `class_names`, they are positions in it."""
    with path.open("rb") as raw:
        try:
            with ZipFile(raw) as archive:
                arrays = _read_arrays(path, archive)
        except UserError:
            raise
        except Exception as error:  # from the archive, its compression, or an array's header
            raise UserError(f"{path}: not a readable .npz of plain arrays ({first_line(error)})") from None

    classes = np.unique(arrays["train_labels"])
    if len(classes) > MAX_CLASSES:
        raise UserError(f"{path}: train_labels has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")
    train, test = (_split(path, name, arrays, classes) for name in ("train", "test"))
    if train.items.shape[1] != test.items.shape[1]:
        raise UserError(f"{path}: train_features are {train.items.shape[1]} wide, test_features {test.items.shape[1]}")
    if (given := arrays.get("class_names")) is not None:
        if given.ndim != 1 or classes.dtype.kind not in "iu" or classes[0] < 0 or classes[-1] >= len(given):
            raise UserError(f"{path}: with class_names, the labels must be positions in it")
        classes = given[classes]
    names = [name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name) for name in classes]
    for name in names:
        checked_name(name, path)
    return Dataset(train, test, names)


def _read_arrays(path: Path, archive: ZipFile) -> dict[str, np.ndarray]:
    """All headers are checked first, since a few bytes can announce an array of any size."""
    keys = [key for key in (*KEYS, "class_names") if f"{key}.npy" in archive.namelist()]
    if missing := [key for key in KEYS if key not in keys]:
        raise UserError(f"{path}: lacks {', '.join(missing)}")
    total = 0
    for key in keys:
        with archive.open(f"{key}.npy") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.kind not in "biufSU" or min(shape, default=0) < 0:
            raise ValueError(f"{key} holds neither numbers nor text")
        if len(shape) > 1 and shape[1] > MAX_WIDTH:
            raise UserError(f"{path}: {key} is {shape[1]:,} wide, and the limit is {MAX_WIDTH:,}")
        total += math.prod(shape) * max(dtype.itemsize, 4)  # features become float32
    if total > (limit := min(MAX_BYTES, (256 << 20) + MAX_EXPANSION * path.stat().st_size)):
        raise UserError(f"{path}: its arrays take {total >> 20:,} MiB, and the limit for it is {limit >> 20:,} MiB")
    arrays = {}
    for key in keys:
        with archive.open(f"{key}.npy") as file:
            arrays[key] = npy.read_array(file, allow_pickle=False)
    return arrays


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
    with np.errstate(over="ignore"):
        features = features.astype(np.float32, copy=False)
    largest = np.maximum(features.max(axis=1), -features.min(axis=1))  # NaN if the row has one
    if (bad := np.flatnonzero(~((largest > 0) & (largest <= MAX_VALUE)))).size:
        cause = f"is all zero, or holds NaN or a value beyond {MAX_VALUE:g}"
        raise UserError(f"{path}: row {bad[0]} of {name}_features {cause}")
    if (labels.dtype.kind in "SU" or classes.dtype.kind in "SU") and labels.dtype.kind != classes.dtype.kind:
        raise UserError(f"{path}: train_labels are {classes.dtype}, and {name}_labels {labels.dtype}")
    if (strangers := labels[~np.isin(labels, classes)]).size:
        stranger = first_few([repr(strangers[0].item())])
        raise UserError(f"{path}: {name}_labels has {stranger}, which is no class of train_labels")
    return Split(features, np.searchsorted(classes, labels).astype(np.int64), torch.from_numpy)
