"""HC-SOINN and STAR as heads of any learner. The mathematics is in utils/; this file only says when to call it."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.base import Learner
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.heads.base import FeatureHead, space_name
from hcsoinn.models.task import Task
from hcsoinn.utils.classifiers.ncm import NCM
from hcsoinn.utils.hcsoinn import HCSOINN
from hcsoinn.utils.star import STAR
from hcsoinn.utils.storage.state import State


def make_classifier(settings: Settings, whiten: bool = False) -> HCSOINN:
    refined = settings.hcsoinn_use_soinn_refinement and settings.hcsoinn_soinn_max_iter > 0
    return HCSOINN(
        alpha=settings.hcsoinn_w_alpha if whiten else settings.hcsoinn_alpha,
        k_init=settings.hcsoinn_max_proto_per_class,
        linkage=settings.hcsoinn_linkage,
        refinement=settings.hcsoinn_refinement if refined else "none",
        age_max=settings.hcsoinn_soinn_ad,
        passes=max(1, settings.hcsoinn_soinn_max_iter),
        prune_degree=settings.hcsoinn_soinn_max_degree_for_removal,
        whiten=whiten,
    )


def count_nodes(classifiers: Collection[HCSOINN]) -> dict[str, list[int]]:
    return {
        "clusters": np.concatenate([part.n_clusters_ for part in classifiers]).tolist(),
        "nodes": np.concatenate([part.n_nodes_ for part in classifiers]).tolist(),
    }


class NodeCache:
    """Builds a task's nodes once for all the heads of a run. Its arrays never change, so heads share them."""

    def __init__(self, settings: Settings) -> None:
        self.twin = make_classifier(settings)
        self.samples: tuple[Tensor, Tensor] | None = None  # what the twin was fitted to

    def teach(self, classifier: HCSOINN, features: Tensor, labels: Tensor) -> None:
        if not (self.samples and all(map(torch.equal, self.samples, (features, labels), strict=False))):
            self.twin.fit(features, labels)
            self.samples = features, labels
        classifier.partial_fit_after(self.twin, features, labels)


class TopologyHead(FeatureHead[HCSOINN]):
    """HC-SOINN. A class's nodes stay where its own task left them."""

    def __init__(self, learner: Learner, builder: NodeCache) -> None:
        super().__init__(learner, partial(make_classifier, learner.settings))
        self.builder = builder
        self.newest: NCM | None = None

    def teach(self, classifier: HCSOINN, features: Tensor, labels: Tensor) -> None:
        self.builder.teach(classifier, features, labels)

    def add(self, task: Task) -> None:
        super().add(task)
        if self.learner.settings.hcsoinn_late_nodes and task.index == len(self.learner.tasks) - 1:
            if self.newest is None or self.newest.classes[0] < self.learner.tasks[-1].start:
                self.newest = NCM()
            self.newest.partial_fit(task.features(self.learner.space(task.index)).flatten(1), task.labels)

    def scores(self, features: Tensor) -> Tensor:
        scores = super().scores(features)
        if self.newest is not None:  # as the published SimpleCIL and EASE, which evaluate before they build the nodes
            space = self.learner.space(len(self.learner.tasks) - 1)
            scores[:, self.newest.classes] = self.learner.head_scores(self.newest, features, space)
        return scores

    def state(self) -> State:
        return super().state() | ({} if self.newest is None else {"newest": self.newest.state()})

    def restore(self, state: State) -> None:
        super().restore(state)
        if "newest" in state:
            self.newest = NCM().restore(state["newest"]).to(self.device)

    def facts(self) -> dict[str, Any]:
        return super().facts() | count_nodes(self.classifiers.values())


class AlignedHead(TopologyHead):
    """HC-SOINN+STAR: the same nodes, each moved along with one stored training image. Anchors are image ids."""

    def __init__(self, learner: Learner, builder: NodeCache) -> None:
        super().__init__(learner, builder)
        self.aligners: dict[range, STAR] = {}

    def follow(self, task: Task) -> None:
        for space, star in self.aligners.items():
            star.align(partial(_embed_anchors, task, space), batch_size=None)

    def add(self, task: Task) -> None:
        super().add(task)
        space = self.learner.space(task.index)
        if space not in self.aligners:
            self.aligners[space] = STAR(self.classifiers[space], self.learner.settings.star_lambda)
        self.aligners[space].select(task.features(space).flatten(1), task.labels, task.ids)

    def stored_images(self) -> set[int]:
        return {int(id_) for star in self.aligners.values() for id_ in star.anchors}

    def state(self) -> State:
        return super().state() | {"aligners": {space_name(space): s.state() for space, s in self.aligners.items()}}

    def restore(self, state: State) -> None:
        super().restore(state)
        for space, part in self.classifiers.items():
            self.aligners[space] = STAR(part, self.learner.settings.star_lambda)
            self.aligners[space].restore(state["aligners"][space_name(space)])


def _embed_anchors(task: Task, space: range, ids: list[int]) -> Tensor:
    return task.embed(np.array(ids), space).flatten(1)
