"""HC-SOINN and STAR as heads. The mathematics is in utils/; this file only says when to call it."""

import math
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.engine.source import FeatureSource, Queries
from hcsoinn.models.heads.base import PerSpaceHead, Removal, Shared, forget_means, in_space, mean_scores, space_name
from hcsoinn.models.heads.settings import HeadSettings, HeadSpec
from hcsoinn.models.heads.subspaces import Subspaces
from hcsoinn.utils.classifiers.ncm import NCM
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.hcsoinn import HCSOINN
from hcsoinn.utils.star import STAR
from hcsoinn.utils.storage.state import State
from hcsoinn.utils.topology.scoring import Scorer


def make_classifier(settings: HeadSettings, whiten: bool = False) -> HCSOINN:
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
    """Builds a task's nodes once for all heads that have the same settings for them. Nodes never change in place."""

    def __init__(self) -> None:
        self.samples: tuple[Tensor, Tensor] | None = None
        self.built: dict[str, HCSOINN] = {}  # from those samples, by their settings

    @classmethod
    def of(cls, shared: Shared) -> NodeCache:
        return shared.cache.setdefault("nodes", cls())

    def partial_fit(self, classifier: HCSOINN, features: Tensor, labels: Tensor) -> None:
        if not (self.samples and all(map(torch.equal, self.samples, (features, labels), strict=True))):
            self.samples, self.built = (features, labels), {}
        settings = classifier.get_params() | {"alpha": None, "whiten": False}
        if str(settings) not in self.built:
            self.built[str(settings)] = HCSOINN(**settings).fit(features, labels)
        classifier.partial_fit_after(self.built[str(settings)], features, labels)


class TopologyHead(PerSpaceHead[HCSOINN]):
    """HC-SOINN. A class's nodes stay where its own task left them."""

    can_forget = True

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.newest: NCM | None = None  # with hcsoinn_late_nodes, the means of the newest task's classes
        self.scorers: dict[range, Scorer] = {}  # only in an export

    def make(self) -> HCSOINN:
        return make_classifier(self.settings)

    def fit(self, space: range, features: Tensor, labels: Tensor) -> None:
        NodeCache.of(self.shared).partial_fit(self.classifiers[space], features, labels)
        if self.settings.hcsoinn_late_nodes and labels[0] >= (first := self.source.tasks[-1].start):
            if self.newest is None or self.newest.classes[0] < first:
                self.newest = NCM()
            self.newest.partial_fit(features, labels)

    def forget(self, removal: Removal) -> None:
        for space, part in list(self.classifiers.items()):
            self._forget_in(space, part.manifolds_.keys() & removal.labels)
            if not hasattr(part, "classes_"):
                del self.classifiers[space]
        if self.newest is not None:
            forget_means(self.newest, removal.labels)
            self.newest = self.newest if len(self.newest.classes) else None

    def constants(self) -> Iterable[object]:
        return [manifold for part in self.classifiers.values() for manifold in part.manifolds_.values()]

    def space_scores(self, space: range, features: Tensor) -> Tensor:
        if subspaces := self.source.subspaces():
            return self._subspace_scores(subspaces, space, features)
        return self.scorers.get(space, self.classifiers[space].class_scores)(in_space(features, space))

    def scores(self, queries: Queries) -> Tensor:
        scores = super().scores(queries)
        if self.newest is not None:  # as the published SimpleCIL and EASE, which evaluate before they build the nodes
            space = self.source.space(len(self.source.tasks) - 1)
            newest = mean_scores(self.newest, self.source, space, queries.features)
            scores[:, -newest.shape[1] :] = newest
        return scores

    def prepare_export(self) -> None:
        if not self.source.subspaces():
            self.scorers = {space: part.scorer() for space, part in self.classifiers.items()}

    def state(self) -> State:
        return super().state() | ({} if self.newest is None else {"newest": self.newest.state()})

    def restore(self, state: State) -> None:
        super().restore(state)
        if "newest" in state:
            self.newest = NCM().restore(state["newest"]).to(self.source.device)

    def facts(self) -> dict[str, Any]:
        return super().facts() | count_nodes(self.classifiers.values())

    def _forget_in(self, space: range, labels: set[int]) -> None:
        self.classifiers[space].forget(labels)

    def _subspace_scores(self, subspaces: Subspaces, space: range, features: Tensor) -> Tensor:
        """Eq. 7 with EASE's weighted sum in place of both cosines, so that α = 1 is EASE itself."""
        classifier = self.classifiers[space]
        counts = classifier.n_nodes_.tolist()
        labels = torch.tensor([*classifier.classes_, *classifier.classes_.repeat(counts)], device=features.device)
        # The nodes are taken at the scale of the synthetic prototypes that will extend them.
        nodes = classifier.nodes_ * np.linalg.norm(classifier.raw_nodes_, axis=1, keepdims=True)
        vectors = torch.cat([features.new_tensor(classifier.means_), features.new_tensor(nodes)])
        to_mean, *to_nodes = subspaces.match(features, vectors, labels, space).split([len(counts), *counts], dim=1)
        to_nearest = torch.stack([own.amax(1) for own in to_nodes], dim=1)
        return torch.lerp(to_nearest, to_mean, self.settings.hcsoinn_alpha)


class AlignedHead(TopologyHead):
    """HC-SOINN+STAR: the same nodes, each moved along with one stored training image. Anchors are image ids."""

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.aligners: dict[range, STAR] = {}
        self.images_per_class = self.settings.hcsoinn_max_proto_per_class or math.inf

    def follow(self, ids: np.ndarray) -> None:
        for space, star in self.aligners.items():
            star.align(partial(self._embed, space), batch_size=None)

    def add(self, task: int, ids: np.ndarray) -> None:
        super().add(task, ids)
        space = self.source.space(task)
        if space not in self.aligners:
            self.aligners[space] = STAR(self.classifiers[space], self.settings.star_lambda)
        star, labels = self.aligners[space], self.source.labels(ids)
        ids = self.shared.storable(ids)
        if not set(labels.tolist()) <= set(self.source.labels(ids).tolist()):
            raise UserError(f"{self.spec.name} needs a stored image of each class; forget the class, and learn it anew")
        star.select(self._embed(space, ids), self.labels(ids), ids)

    def forget(self, removal: Removal) -> None:
        super().forget(removal)
        self.aligners = {space: star for space, star in self.aligners.items() if space in self.classifiers}

    def stored_images(self) -> set[int]:
        return {int(id_) for star in self.aligners.values() for id_ in star.anchors}

    def state(self) -> State:
        return super().state() | {"aligners": {space_name(space): s.state() for space, s in self.aligners.items()}}

    def restore(self, state: State) -> None:
        super().restore(state)
        for space, part in self.classifiers.items():
            self.aligners[space] = STAR(part, self.settings.star_lambda)
            self.aligners[space].restore(state["aligners"][space_name(space)])

    def _forget_in(self, space: range, labels: set[int]) -> None:
        self.aligners[space].forget(labels)  # and with it the classifier

    def _embed(self, space: range, ids: Collection[int]) -> Tensor:
        return self.source.features(np.array(ids), space).flatten(1)
