"""What a head reads: a feature source. A live learner is one, and the record of a finished run is another."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.heads.subspaces import Subspaces
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Stopwatch


class NotRecorded(UserError):
    """A head has asked for features that the record lacks."""


class Queries(NamedTuple):
    """Images to be scored."""

    features: Tensor  # [n, all segments, width]
    own_scores: Callable[[str], Tensor]  # the name of one of the method's own classifiers → [n, classes so far]


class FeatureSource(ABC):
    """It stands between two tasks, and gives features as the network makes them there. Images are named by ids."""

    device: torch.device
    clock: Stopwatch
    seed: int  # of the run
    width: int  # of a segment
    n_tasks: int  # as planned
    own_heads: list[str]  # the names of the method's own classifiers, the main one first
    tasks: list[range]  # the new classes of each task so far
    versions: Counter[int]  # how often training has changed each segment

    @abstractmethod
    def advance(self, task: TaskData, will_read: bool = True) -> None:
        """Move past the next task's training. `will_read` says whether a head will ask for its images."""

    @abstractmethod
    def space(self, task: int) -> range:
        """The segments that describe the classes of a task."""

    @abstractmethod
    def features(self, ids: np.ndarray, segments: Sequence[int]) -> Tensor:
        """Of training images: [ids, segments, width]."""

    @abstractmethod
    def labels(self, ids: np.ndarray) -> np.ndarray:
        """Of training images."""

    @abstractmethod
    def queries(self, ids: np.ndarray) -> Queries:
        """Test images."""

    @abstractmethod
    def test_labels(self, ids: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def subspaces(self) -> Subspaces | None:
        """The method's own way of meeting a class in all segments, if it has one."""

    @abstractmethod
    def rehearsed_images(self) -> set[int]:
        """The training images that the method itself stores."""

    def keep(self, ids: set[int]) -> None:  # noqa: B027
        """Say that of the training images read so far, only these will be read again."""

    @property
    def segments(self) -> range:
        return range(self.space(len(self.tasks) - 1).stop)
