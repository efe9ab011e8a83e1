"""HC-SOINN-W as a head of any learner. The mathematics is in utils/; this file only says when to call it."""

from typing import Any

import numpy as np
from torch import Tensor

from hcsoinn.models.base import Learner
from hcsoinn.models.heads.base import Head
from hcsoinn.models.heads.plugin import NodeCache, count_nodes, make_classifier
from hcsoinn.models.task import Task
from hcsoinn.utils.herding import herd
from hcsoinn.utils.storage.state import State, as_array


class WhitenedHead(Head):
    """HC-SOINN-W, and with a budget of anchors for each class, HC-SOINN-W+STAR.

    It sees the mean of the learner's segments, so a new segment is one more drift, and all classes share one metric.
    """

    def __init__(self, learner: Learner, builder: NodeCache, budget: int = 0) -> None:
        super().__init__(learner)
        self.classifier = make_classifier(learner.settings, whiten=True)
        self.builder = builder
        self.budget = budget
        self.anchors: dict[int, np.ndarray] = {}  # label → image ids
        self.before: Tensor | None = None  # the features of `_drift_samples`, from `prepare` until `follow`
        self.stamp: list[int] = []  # and the versions of their segments

    def prepare(self, task: Task) -> None:
        """Where training then changes nothing, the embedder still holds these features, and no pass is added."""
        if self.learner.tasks:
            self.before, self.stamp = self._embed(task, self._drift_samples(task)[0]), self._versions()

    def follow(self, task: Task) -> None:
        before, self.before = self.before, None
        if before is not None and self._versions() != self.stamp:
            ids, labels = self._drift_samples(task)
            self.classifier.transport(before, self._embed(task, ids), labels)

    def add(self, task: Task) -> None:
        labels = task.labels.cpu().numpy()
        self.builder.teach(self.classifier, self._embed(task, task.ids), task.labels)
        for label in np.unique(labels).tolist() if self.budget else ():
            ids = np.concatenate([self.anchors.get(label, task.ids[:0]), task.ids[labels == label]])
            features = self._embed(task, ids)
            mean = features.new_tensor(self.classifier.manifold(label).mean)
            self.anchors[label] = ids[herd(features, mean, self.budget)]

    def scores(self, features: Tensor) -> Tensor:
        return self.classifier.class_scores(features.mean(dim=1))

    def stored_images(self) -> set[int]:
        return {id_ for ids in self.anchors.values() for id_ in ids.tolist()}

    def state(self) -> State:
        pairs = [(id_, label) for label, ids in self.anchors.items() for id_ in ids]
        return {"classifier": self.classifier.state(), "anchors": np.array(pairs, dtype=np.int64).reshape(-1, 2)}

    def restore(self, state: State) -> None:
        self.classifier.restore(state["classifier"])
        ids, labels = as_array(state["anchors"]).T
        self.anchors = {label: ids[labels == label] for label in dict.fromkeys(labels.tolist())}

    def facts(self) -> dict[str, Any]:
        return super().facts() | count_nodes([self.classifier])

    def _drift_samples(self, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """The ids and labels of the images that show the drift: the task's own, and the anchors."""
        labels = [np.full(len(ids), label) for label, ids in self.anchors.items()]
        return np.concatenate([task.ids, *self.anchors.values()]), np.concatenate([task.labels.cpu().numpy(), *labels])

    def _embed(self, task: Task, ids: np.ndarray) -> Tensor:
        return task.embed(ids, self.learner.segments).mean(dim=1)

    def _versions(self) -> list[int]:
        return [self.learner.versions[segment] for segment in self.learner.segments]
