"""k-NN, RanPAC, SLDA and FeCAM as heads. As published, none follows a drift, and all read the first task's space."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.engine.source import FeatureSource, Queries
from hcsoinn.models.heads.base import Head, Removal, Shared, in_space
from hcsoinn.models.heads.settings import HeadSpec
from hcsoinn.utils.classifiers.base import IncrementalClassifier
from hcsoinn.utils.classifiers.fecam import FeCAM
from hcsoinn.utils.classifiers.knn import KNN
from hcsoinn.utils.classifiers.ranpac import RanPAC
from hcsoinn.utils.classifiers.slda import SLDA
from hcsoinn.utils.storage.state import State, as_array


class FirstSpaceHead(Head):
    """One classifier for all classes."""

    can_forget = False
    holds_matrix = True  # one that grows with the width of the features

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        if self.holds_matrix:
            self.check_width(len(source.space(0)), "leave this head out")
        self.classifier = self.make()

    @abstractmethod
    def make(self) -> IncrementalClassifier: ...

    def add(self, task: int, ids: np.ndarray) -> None:
        self.classifier.partial_fit(self.source.features(ids, self.source.space(0)).flatten(1), self.labels(ids))

    def scores(self, queries: Queries) -> Tensor:
        return self.classifier.class_scores(in_space(queries.features, self.source.space(0)))

    def segments_read(self, task: int, newest: int) -> Sequence[int]:
        return self.source.space(0)

    def state(self) -> State:
        return {"classifier": self.classifier.state()}

    def restore(self, state: State) -> None:
        self.classifier.restore(state["classifier"]).to(self.source.device)


class RanPACHead(FirstSpaceHead):
    def make(self) -> RanPAC:
        return RanPAC()


class SLDAHead(FirstSpaceHead):
    def make(self) -> SLDA:
        return SLDA()


class FeCAMHead(FirstSpaceHead):
    def make(self) -> FeCAM:
        return FeCAM()


class NeighbourHead(FirstSpaceHead):
    """KNN. A feature stays as its own task left it."""

    can_forget = True
    holds_matrix = False

    def make(self) -> KNN:
        return KNN(None if self.settings.knn_use_all else self.settings.knn_k, self.settings.knn_metric)

    def forget(self, removal: Removal) -> None:
        state = self.classifier.state()
        kept = ~torch.isin(state["labels"], state["labels"].new_tensor(removal.labels))
        self.classifier.restore({name: rows[kept] for name, rows in state.items()})


class UpperBoundHead(NeighbourHead):
    """KNN-upperbound stores every training image and embeds it again after each task, to show what the drift costs."""

    images_per_class = math.inf

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.ids = np.empty(0, dtype=np.int64)

    def add(self, task: int, ids: np.ndarray) -> None:
        self.ids, self.classifier = np.concatenate([self.ids, ids]), self.make()
        super().add(task, self.ids)

    def forget(self, removal: Removal) -> None:
        super().forget(removal)
        self.ids = self.ids[~np.isin(self.source.labels(self.ids), removal.labels)]

    def stored_images(self) -> set[int]:
        return set(self.ids.tolist())

    def state(self) -> State:
        return super().state() | {"ids": self.ids}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.ids = as_array(state["ids"])
