"""What a head is. It turns features into classes, and never sees an image or influences training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hcsoinn.models.base import Classifier, Learner
from hcsoinn.models.task import Task
from hcsoinn.utils.classifiers.base import IncrementalClassifier
from hcsoinn.utils.storage.state import State, count_bytes


class Restorable(Classifier, Protocol):
    def state(self) -> State: ...
    def restore(self, state: State, /) -> Any: ...


def space_name(space: range) -> str:
    """Its key in a state."""
    return f"segments_{space.start}_{space.stop}"


class Head(ABC):
    """In each task: `prepare`, and after training `follow` the drift, `add` the new classes and give `scores`."""

    reads_training_features = True

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    @property
    def device(self) -> torch.device:
        return next(chain(self.learner.parameters(), self.learner.buffers())).device

    def prepare(self, task: Task) -> None:  # noqa: B027
        """See the task's features as they are before the learner grows and trains."""

    def follow(self, task: Task) -> None:  # noqa: B027
        """Move what is known of the old classes to where the learner now puts them."""

    def add(self, task: Task) -> None:  # noqa: B027
        """Learn the task's classes, or more images of an earlier task's."""

    @abstractmethod
    def scores(self, features: Tensor) -> Tensor:
        """[n, all segments, width] → [n, classes so far]"""

    def stored_images(self) -> set[int]:
        """The ids of the training images that the head will ask to have embedded again."""
        return set()

    def needed_images(self) -> set[int]:
        """Those, and the ones that its learner rehearses."""
        return self.stored_images() | self.learner.stored_images()

    def state(self) -> State:
        """All that the head has learned, between two tasks."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        """Take up a `state`, in a fresh head whose learner has been through the same tasks and is on its device."""

    def facts(self) -> dict[str, Any]:
        """What the results tell of the head, beside its accuracy."""
        return {"stored_images": len(self.needed_images()), "bytes": count_bytes(self.state())}


class OwnHead(Head):
    """A classifier of the method's own, which learns with the learner."""

    reads_training_features = False

    def __init__(self, learner: Learner, classifier: Callable[[Tensor], Tensor]) -> None:
        super().__init__(learner)
        self.classifier = classifier

    def scores(self, features: Tensor) -> Tensor:
        return self.classifier(features)


class FeatureHead[C: Restorable](Head):
    """A classifier for each of the learner's spaces: one in all for most methods, one a task for EASE and CL-LoRA."""

    def __init__(self, learner: Learner, make: Callable[[], C]) -> None:
        super().__init__(learner)
        self.make = make
        self.classifiers: dict[range, C] = {}

    def add(self, task: Task) -> None:
        space = self.learner.space(task.index)
        if space not in self.classifiers:
            self.classifiers[space] = self.make()
        self.teach(self.classifiers[space], task.features(space).flatten(1), task.labels)

    def teach(self, classifier: C, features: Tensor, labels: Tensor) -> None:
        classifier.partial_fit(features, labels)

    def scores(self, features: Tensor) -> Tensor:
        columns = [self.learner.head_scores(part, features, space) for space, part in self.classifiers.items()]
        return torch.cat(columns, dim=1)

    def state(self) -> State:
        return {"classifiers": {space_name(space): part.state() for space, part in self.classifiers.items()}}

    def restore(self, state: State) -> None:
        for space in dict.fromkeys(map(self.learner.space, range(len(self.learner.tasks)))):
            self.classifiers[space] = part = self.make()
            part.restore(state["classifiers"][space_name(space)])
            if isinstance(part, nn.Module):
                part.to(self.device)


class RivalHead(Head):
    """One classifier for all classes, in the first task's space: as published, the rivals adapt to that task alone."""

    def __init__(self, learner: Learner, classifier: IncrementalClassifier) -> None:
        super().__init__(learner)
        self.classifier = classifier

    def add(self, task: Task) -> None:
        self.classifier.partial_fit(task.features(self.learner.space(0)).flatten(1), task.labels)

    def scores(self, features: Tensor) -> Tensor:
        return self.classifier.class_scores(features[:, self.learner.space(0)].flatten(1))

    def state(self) -> State:
        return {"classifier": self.classifier.state()}

    def restore(self, state: State) -> None:
        self.classifier.restore(state["classifier"]).to(self.device)
