"""Asking a model about images. Nothing here imports torch, so whatever turns pixels into scores can stand behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np

from hcsoinn.utils.calibration import KNOWN_RATE, Calibration, check_known_rate
from hcsoinn.utils.data.images import THREADS, ImageSource, is_one_image, open_image, reusable
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError

type Images = ImageSource | Iterable[ImageSource]


class Answer(NamedTuple):
    scores: np.ndarray  # [classes]
    embedding: np.ndarray  # [width]


class Neighbour(NamedTuple):
    """A learned image that is near a query."""

    path: str
    label: str
    similarity: float  # the cosine of the two embeddings


class Network(ABC):
    """One head of one model, as it was at one moment. It never changes, and several threads may run it."""

    classes: list[str]
    head: str
    preprocessing: Preprocessing
    batch_size: int
    width: int  # of an embedding

    @abstractmethod
    def __call__(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From 8-bit test views [n, 3, size, size] to float32 scores [n, classes] and embeddings [n, width]."""

    @abstractmethod
    def calibration(self) -> Calibration:
        """Or a UserError that says why there is none."""

    @abstractmethod
    def nearest(self, embeddings: np.ndarray, count: int) -> list[list[Neighbour]]:
        """For each embedding the nearest learned images, or a UserError that says why they are not known."""

    def fingerprints(self) -> set[bytes]:
        """Of the learned images, as far as they are known."""
        return set()

    def answers(self, images: Iterable[ImageSource]) -> Iterator[list[tuple[ImageSource, Answer | UserError]]]:
        """Batch by batch, each image with its answer, or with the reason why it cannot be read.

        The next batch is decoded while the network runs, so two batches are in memory.
        """
        with ThreadPoolExecutor(THREADS) as pool:
            batches = batched((self._start(pool, image) for image in images), self.batch_size, strict=False)
            for batch, _ in pairwise(_then_nothing(batches)):
                views = [view.result() if isinstance(view, Future) else view for _, view in batch]
                pixels = [view for view in views if not isinstance(view, UserError)]
                rows = map(Answer, *self(np.ascontiguousarray(pixels)), strict=True) if pixels else iter(())
                results = [view if isinstance(view, UserError) else next(rows) for view in views]
                yield [(image, result) for (image, _), result in zip(batch, results, strict=True)]

    def _start(self, pool: ThreadPoolExecutor, image: ImageSource) -> tuple[ImageSource, Future | UserError]:
        try:  # An open file is read at once, as its owner may close it.
            return image, pool.submit(self._view, reusable(image))
        except UserError as error:
            return image, error

    def _view(self, image: ImageSource) -> np.ndarray | UserError:
        try:
            return self.preprocessing.pixels(open_image(image, min_side=self.preprocessing.min_side()))
        except UserError as error:
            return error


class Predictor(ABC):
    """An image is a path, a PIL image, encoded bytes, an open binary file, or an 8-bit array or tensor.

    Each method takes one image or many, and gives a row for each. Any number of threads may ask at once.
    """

    @abstractmethod
    def network(self) -> Network:
        """The model as it is now. Its answers and its classes belong together, whatever is learned meanwhile."""

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the columns of `scores` and `predict_proba`."""
        return list(self.network().classes)

    def predict(self, images: Images) -> list[str]:
        """The name of the nearest class, also for an image that is of none."""
        network = self.network()
        return [network.classes[answer.scores.argmax()] for answer in _answers(network, images)]

    def scores(self, images: Images) -> np.ndarray:
        """The head's scores [images, classes]. Higher is better; they are not probabilities."""
        return _scores(self.network(), images)

    def predict_proba(self, images: Images) -> np.ndarray:
        """The probability of each class [images, classes], given that the image is of one of them."""
        network = self.network()
        return network.calibration().probabilities(_scores(network, images))

    def is_known(self, images: Images, known_rate: float = KNOWN_RATE) -> np.ndarray:
        """Whether each image is of a class that the model has. About `known_rate` of those that are will pass."""
        check_known_rate(known_rate)
        network = self.network()
        calibration = network.calibration()
        return np.array([calibration.is_known(each.scores, known_rate) for each in _answers(network, images)], bool)

    def embed(self, images: Images) -> np.ndarray:
        """The features [images, width] that the head reads."""
        network = self.network()
        return np.array([each.embedding for each in _answers(network, images)], np.float32).reshape(-1, network.width)

    def explain(self, images: Images, count: int = 3) -> list[list[Neighbour]]:
        """For each image, the learned images that are most like it."""
        if not (isinstance(count, int) and count > 0):
            raise UserError(f"count: expected a positive whole number, got {count!r}")
        network = self.network()
        batches = batched((each.embedding for each in _answers(network, images)), 256, strict=False)
        return [nearest for batch in batches for nearest in network.nearest(np.array(batch), count)]


def _answers(network: Network, images: Images) -> Iterator[Answer]:
    for batch in network.answers(as_collection(images)):
        for _, answer in batch:
            if isinstance(answer, UserError):
                raise answer
            yield answer


def _scores(network: Network, images: Images) -> np.ndarray:
    return np.array([each.scores for each in _answers(network, images)], np.float32).reshape(-1, len(network.classes))


def as_collection(images: Images) -> Iterable[ImageSource]:
    """What is neither an image nor a collection passes as one image, to be refused by name when it is opened."""
    return images if isinstance(images, Iterable) and not is_one_image(images) else [images]  # type: ignore[list-item, return-value]


def _then_nothing[T](batches: Iterable[tuple[T, ...]]) -> Iterator[tuple[T, ...]]:
    yield from batches
    yield ()
