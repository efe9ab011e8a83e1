"""The k-NN classifier as a head of any learner."""

from dataclasses import replace

import numpy as np

from hcsoinn.models.base import Learner
from hcsoinn.models.heads.base import RivalHead
from hcsoinn.models.task import Task
from hcsoinn.utils.classifiers.knn import KNN
from hcsoinn.utils.storage.state import State, as_array


def make_knn(learner: Learner) -> KNN:
    settings = learner.settings
    return KNN(None if settings.knn_use_all else settings.knn_k, settings.knn_metric)


class NeighbourHead(RivalHead):
    """KNN. A feature stays as its own task left it."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner, make_knn(learner))


class UpperBoundHead(NeighbourHead):
    """KNN-upperbound stores every training image and embeds it again after each task, to show what the drift costs."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self.ids = np.empty(0, dtype=np.int64)

    def add(self, task: Task) -> None:
        self.ids, self.classifier = np.concatenate([self.ids, task.ids]), make_knn(self.learner)
        super().add(replace(task, ids=self.ids))

    def stored_images(self) -> set[int]:
        return set(self.ids.tolist())

    def state(self) -> State:
        return super().state() | {"ids": self.ids}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.ids = as_array(state["ids"])
