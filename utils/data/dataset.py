"""What a data set is, wherever it came from."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from hcsoinn.utils.files import digest


@dataclass(frozen=True)
class Split:
    """Labelled samples. A sample's position here is its id."""

    items: np.ndarray  # paths [n], 8-bit pixels [n, height, width, 3], or features [n, width]
    labels: np.ndarray  # [n], positions in the data set's class names
    open: Callable[[Any], Any]  # an item as an RGB image, or as a tensor if it is a feature

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, ids: np.ndarray) -> Self:
        return replace(self, items=self.items[ids], labels=self.labels[ids])

    def ids_of(self, classes: range) -> np.ndarray:
        return np.flatnonzero((classes.start <= self.labels) & (self.labels < classes.stop))

    def digest(self) -> str:
        """Files count by name and size, so a copy of a folder is the same data."""
        if self.items.ndim == 1:
            content: Any = [(Path(path).name, os.path.getsize(path)) for path in self.items]
        else:
            content = hashlib.sha256(np.ascontiguousarray(self.items).data).hexdigest()
        return digest([content, self.labels.tolist()])


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    class_names: list[str]

    def digest(self) -> str:
        return digest([self.class_names, self.train.digest(), self.test.digest()])
