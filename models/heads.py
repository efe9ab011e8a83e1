"""What a head is. It turns features into classes, and never sees an image or influences training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from hcsoinn.models.base import Classifier, Learner
from hcsoinn.models.task import Task

C = TypeVar("C", bound=Classifier)


class Head(ABC):
    """In each task: `prepare`, and after training `follow` the drift, `add` the new classes and give `scores`."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def prepare(self, task: Task) -> None:  # noqa: B027
        """See the task's features as they are before the learner grows and trains."""

    def follow(self, task: Task) -> None:  # noqa: B027
        """Move what is known of the old classes to where the learner now puts them."""

    def add(self, task: Task) -> None:  # noqa: B027
        """Learn the task's classes."""

    @abstractmethod
    def scores(self, features: Tensor) -> Tensor:
        """[n, all segments, width] → [n, classes so far]"""

    def stored_images(self) -> set[int]:
        """The ids of the training images that the head will ask to have embedded again."""
        return set()

    def facts(self) -> dict[str, Any]:
        """What the results tell of the head, beside its accuracy."""
        return {"stored_images": len(self.stored_images())}


class OwnHead(Head):
    """The method's own classifier: the one head that trains with the learner."""

    def scores(self, features: Tensor) -> Tensor:
        return self.learner.scores(features)


class FeatureHead(Head, Generic[C]):
    """A classifier for each of the learner's spaces: one in all for most methods, one a task for EASE and CL-LoRA."""

    def __init__(self, learner: Learner, make: Callable[[], C]) -> None:
        super().__init__(learner)
        self.make = make
        self.classifiers: dict[range, C] = {}

    def add(self, task: Task) -> None:
        space = self.learner.space(task.index)
        if space not in self.classifiers:
            self.classifiers[space] = self.make()
        self.classifiers[space].partial_fit(task.features(space).flatten(1), task.labels)

    def scores(self, features: Tensor) -> Tensor:
        columns = [self.learner.head_scores(part, features, space) for space, part in self.classifiers.items()]
        return torch.cat(columns, dim=1)
