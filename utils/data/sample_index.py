"""What a model knows of its training images: a fingerprint of each, and the pixels of those that it stores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from PIL import Image

from hcsoinn.utils.data.dataset import FINGERPRINT_BYTES, Split
from hcsoinn.utils.data.images import in_threads, open_image
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.storage.state import State, as_array


@dataclass
class SampleIndex:
    """Every image learned so far. An image's position here is its id."""

    fingerprints: list[bytes] = field(default_factory=list)
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=int))
    pixels: dict[int, np.ndarray] = field(default_factory=dict)  # [height, width, 3] of the stored images, as loaded

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, fingerprints: Iterable[bytes], labels: np.ndarray) -> None:
        self.fingerprints += fingerprints
        self.labels = np.concatenate([self.labels, labels])

    def followed_by(self, new: Split) -> Split:
        """The learned images and then some new files. Of the former, only the stored ones can be opened."""
        items = np.concatenate([np.full(len(self), None), new.items])
        for id_, pixels in self.pixels.items():
            items[id_] = pixels
        return Split(items, np.concatenate([self.labels, new.labels]), _open)

    def state(self) -> State:
        rows = np.frombuffer(b"".join(self.fingerprints), np.uint8).reshape(-1, FINGERPRINT_BYTES)
        return {"fingerprints": rows, "labels": self.labels}

    @classmethod
    def restored(cls, state: State, albums: Iterable[State]) -> Self:
        pixels = {int(id_): as_array(image) for album in albums for id_, image in album.items()}
        fingerprints = as_array(state["fingerprints"]).view(f"V{FINGERPRINT_BYTES}").ravel().tolist()
        return cls(fingerprints, as_array(state["labels"]), pixels)


def album(images: Split, ids: list[int], preprocessing: Preprocessing) -> State:
    """Pixels by id."""
    return dict(zip(map(str, ids), _stored_pixels(images, ids, preprocessing), strict=True))


def stored_bytes(images: Split, ids: list[int], preprocessing: Preprocessing | None) -> dict[int, int]:
    """What each image takes in an album. Features are not stored."""
    if preprocessing is None:
        return dict.fromkeys(ids, 0)
    return {id_: pixels.nbytes for id_, pixels in zip(ids, _stored_pixels(images, ids, preprocessing), strict=True)}


def _stored_pixels(images: Split, ids: list[int], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Each image is shrunk as its test view would shrink it, so that view stays the same."""

    def pixels(id_: int) -> np.ndarray:
        image = images.open(images.items[id_])
        return np.asarray(min(image, preprocessing.resize(image), key=lambda each: each.width * each.height))

    return in_threads(pixels, ids)


def _open(item: Any) -> Image.Image:
    return open_image(item) if isinstance(item, str) else Image.fromarray(item)
