"""Checks on the features and labels that reach the classifier and the aligner."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from hcsoinn.utils.topology.sphere import lengths

SHORTEST, LONGEST = 1e-18, 1e18  # the lengths whose squares float32 can hold


def as_features(X: Any, first_row: int = 0) -> np.ndarray:
    """An array or tensor as a float32 or float64 matrix, whose rows all have a direction."""
    X = _as_matrix(X)
    check_lengths(lengths(X), first_row)
    return X


def as_queries(X: Any) -> torch.Tensor:
    """An array or tensor as a matrix on the device that holds it. Its rows are checked as they are scored."""
    if not isinstance(X, torch.Tensor):
        X = _as_matrix(X)
        return torch.from_numpy(X if X.flags.writeable and min(X.strides) >= 0 else X.copy())
    if X.ndim != 2 or X.numel() == 0 or X.is_complex():
        raise ValueError(f"Expected real features of shape [n, width], got {X.dtype} of shape {list(X.shape)}.")
    return X.detach()


def as_shifts(shifts: Any, shape: tuple[int, ...]) -> np.ndarray:
    """An array or tensor as finite float32 shifts of this shape."""
    shifts = np.asarray(to_host(shifts), dtype=np.float32)
    if shifts.shape != shape:
        raise ValueError(f"Expected one shift a node, of shape {list(shape)}, got {list(shifts.shape)}.")
    if not (lengths(shifts) < LONGEST).all():
        raise ValueError("Shifts cannot contain NaN or infinity.")
    return shifts


def as_label_list(labels: Any) -> list[Any]:
    """A collection of labels as a list. A lone string is refused, as it would be read letter by letter."""
    if isinstance(labels, str) or not np.iterable(labels):
        raise ValueError(f"Expected a list of labels, got {labels!r}.")
    return list(to_host(labels))


def rows_by_label(y: Any, n_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct labels, sorted, and the rows that carry each, in their given order."""
    y = column_or_1d(to_host(y), warn=True)
    if len(y) != n_rows:
        raise ValueError(f"Got {n_rows} rows of features but {len(y)} labels.")
    if y.dtype.kind not in "biuU":  # booleans, integers and strings are always labels
        check_classification_targets(y)
    if y.dtype.kind in "iu" and np.can_cast(y.dtype, np.int64):  # NumPy's default integer may have 32 bits
        y = y.astype(np.int64)
    labels, counts = np.unique(y, return_counts=True)
    return labels, np.split(np.argsort(y, kind="stable"), np.cumsum(counts)[:-1])


def take_rows(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Ascending rows of a matrix. Where they are neighbours, as a class's mostly are, this is a view."""
    return features[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] + 1 == len(rows) else features[rows]


def check_lengths(length: np.ndarray, first_row: int) -> None:
    """Refuse the first row that has no cosine, given the lengths of the rows."""
    usable = (length > SHORTEST) & (length < LONGEST)
    if usable.all():
        return
    row = int(usable.argmin())
    if np.isnan(length[row]):
        fault = "contains NaN"
    elif length[row] >= LONGEST:
        fault = f"contains infinity, or is longer than {LONGEST:g}"
    else:
        fault = f"is zero, or shorter than {SHORTEST:g}, and so has no direction"
    raise ValueError(f"Row {first_row + row} of the features {fault}.")


def to_host(values: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)  # NumPy has no bfloat16


def _as_matrix(X: Any) -> np.ndarray:
    return check_array(to_host(X), dtype=[np.float32, np.float64], order="C", ensure_all_finite=False)
