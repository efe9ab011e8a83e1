"""What a model knows of its training images: the fingerprint, label and name of each, and any stored pixels."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from hcsoinn.utils.data.dataset import FINGERPRINT_BYTES, Split
from hcsoinn.utils.data.images import ImageSource, in_threads, open_image
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.storage.state import State, as_array

FORGOTTEN = -1  # the label of an id that is no longer in use


@dataclass
class SampleIndex:
    """Every image learned so far. An image's position here is its id, so a forgotten one leaves an empty row."""

    fingerprints: list[bytes] = field(default_factory=list)
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    paths: list[str] = field(default_factory=list)  # where each was when it was learned; empty if it was no file
    pixels: dict[int, np.ndarray] = field(default_factory=dict)  # [height, width, 3] of the stored images, as loaded

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def ids(self) -> np.ndarray:
        """Those in use."""
        return np.flatnonzero(self.labels != FORGOTTEN)

    def name(self, id_: int) -> str:
        """What the user calls an image: its path, or else its fingerprint."""
        return self.paths[id_] or f"sha256:{self.fingerprints[id_].hex()}"

    def in_order(self, ids: np.ndarray) -> np.ndarray:
        """Sorted by fingerprint, which is an order that does not depend on when or how the images came."""
        return np.array(sorted(ids.tolist(), key=self.fingerprints.__getitem__), dtype=np.int64)

    def copy(self) -> Self:
        return replace(self, **{name: values.copy() for name, values in vars(self).items()})

    def add(self, fingerprints: Iterable[bytes], labels: np.ndarray, images: Iterable[object]) -> None:
        self.fingerprints += fingerprints
        self.labels = np.concatenate([self.labels, labels])
        self.paths += map(path_of, images)

    def erase(self, ids: np.ndarray) -> None:
        self.labels[ids] = FORGOTTEN
        for id_ in ids.tolist():
            self.fingerprints[id_], self.paths[id_] = bytes(FINGERPRINT_BYTES), ""
            self.pixels.pop(id_, None)

    def as_split(self, given: Mapping[int, ImageSource]) -> Split:
        """It shares the labels. Only the stored images, and those that are given by id, can be opened."""
        items = np.full(len(self), None)
        for id_, image in {**given, **self.pixels}.items():
            items[id_] = image
        return Split(items, self.labels, open_image)

    def state(self) -> State:
        rows = np.frombuffer(b"".join(self.fingerprints), np.uint8).reshape(-1, FINGERPRINT_BYTES)
        paths = np.frombuffer("\0".join(self.paths).encode(errors="surrogatepass"), np.uint8)
        return {"fingerprints": rows, "labels": self.labels, "paths": paths}

    @classmethod
    def restored(cls, state: State, shards: Iterable[State]) -> Self:
        pixels = {int(id_): as_array(image) for shard in shards for id_, image in shard.items()}
        fingerprints = as_array(state["fingerprints"]).view(f"V{FINGERPRINT_BYTES}").ravel().tolist()
        labels, paths = as_array(state["labels"]).astype(np.int64), [""] * len(fingerprints)
        if "paths" in state:  # format 1 has none
            paths = as_array(state["paths"]).tobytes().decode(errors="surrogatepass").split("\0")
        if not len(fingerprints) == len(labels) == len(paths):
            raise ValueError("the columns of its ledger differ in length")
        return cls(fingerprints, labels, paths, pixels)


def path_of(image: object) -> str:
    """Absolute, as the model may be asked from any folder. An image in memory has none."""
    return os.path.abspath(os.fsdecode(image)) if isinstance(image, str | os.PathLike) else ""


def image_shard(images: Split, ids: list[int], preprocessing: Preprocessing) -> State:
    """Pixels by id."""
    return dict(zip(map(str, ids), _stored_pixels(images, ids, preprocessing), strict=True))


def stored_bytes(images: Split, ids: list[int], preprocessing: Preprocessing | None) -> dict[int, int]:
    """What each image takes in a shard of images. Features are not stored."""
    if preprocessing is None:
        return dict.fromkeys(ids, 0)
    return {id_: pixels.nbytes for id_, pixels in zip(ids, _stored_pixels(images, ids, preprocessing), strict=True)}


def _stored_pixels(images: Split, ids: list[int], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Each image is shrunk as its test view would shrink it, so that view stays the same."""

    def pixels(id_: int) -> np.ndarray:
        image = images.read(images.items[id_], preprocessing.min_side())
        return np.asarray(min(image, preprocessing.resize(image), key=lambda each: each.width * each.height))

    return in_threads(pixels, ids)
