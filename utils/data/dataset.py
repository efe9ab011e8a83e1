"""What a data set is, wherever it came from."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from hcsoinn.utils.data.images import FINGERPRINT_BYTES, check_images, fingerprint, open_image
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.storage.files import digest


@dataclass(frozen=True)
class Split:
    """Labelled samples. A sample's position here is its id."""

    items: np.ndarray  # paths or other images [n], 8-bit pixels [n, height, width, 3], or features [n, width]
    labels: np.ndarray  # [n], positions in the data set's class names
    open: Callable[[Any], Any]  # an item as an RGB image, or as a tensor if it is a feature

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, item: Any, min_side: int | None = None) -> Any:
        """Open an item. The user's own JPEGs may come reduced to `min_side`; PILOT's sets keep their decoding."""
        return open_image(item, min_side=min_side) if self.open is open_image else self.open(item)

    def take(self, ids: np.ndarray) -> Self:
        return replace(self, items=self.items[ids], labels=self.labels[ids])

    def ids_of(self, classes: range) -> np.ndarray:
        return np.flatnonzero((classes.start <= self.labels) & (self.labels < classes.stop))

    def fingerprints(self) -> list[bytes]:
        """The start of the SHA-256 of each file, or of each array."""
        if self.items.ndim > 1:
            return [bytes.fromhex(_array_digest(item))[:FINGERPRINT_BYTES] for item in self.items]
        try:
            return [*map(fingerprint, self.items)]
        except UserError:
            check_images(self.items)  # it counts every such file, and not only the first
            raise

    def digest(self, read_files: bool) -> str:
        """Files count by content, or else by name and size. Either way a copy of a folder is the same data."""
        if self.items.ndim > 1:
            content: Any = _array_digest(self.items)
        elif read_files:
            content = b"".join(self.fingerprints()).hex()
        else:
            content = [(Path(path).name, os.path.getsize(path)) for path in self.items]
        return digest([content, self.labels.tolist()])


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    class_names: list[str]

    def digest(self, read_files: bool = False) -> str:
        return digest([self.class_names, self.train.digest(read_files), self.test.digest(read_files)])


def _array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
