"""HC-SOINN-W as a head. The mathematics is in utils/; this file only says when to call it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hcsoinn.models.engine.source import FeatureSource, Queries
from hcsoinn.models.heads.base import Head, Removal, Shared
from hcsoinn.models.heads.plugin import NodeCache, count_nodes, make_classifier
from hcsoinn.models.heads.settings import HeadSpec
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.herding import herd
from hcsoinn.utils.storage.state import State, as_array
from hcsoinn.utils.topology.inputs import rows_by_label
from hcsoinn.utils.topology.metric import added_scatter, degrees_of_freedom
from hcsoinn.utils.topology.scoring import Scorer


class WhitenedHead(Head):
    """HC-SOINN-W. It sees the mean of the segments that describe any class, so all classes share one metric.

    A new segment is then one more drift, which transport follows like any other.
    """

    reads_before_training = True

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.classifier = make_classifier(self.settings, whiten=True)
        self.scorer: Scorer | None = None  # only in an export
        self.anchors: dict[int, np.ndarray] = {}  # label → image ids
        self.before: Tensor | None = None  # the features of `_drift_samples`, from `prepare` until `follow`
        self.versions_before: dict[int, int] = {}
        self.concatenates = self.settings.hcsoinn_w_features == "concat"
        if self.concatenates and source.space(0) != source.space(source.n_tasks - 1):
            raise UserError(f"hcsoinn_w_features: {spec.name} cannot concat segments that grow in number; use mean")
        self.check_width(len(source.space(0)) if self.concatenates else 1, "set use_whitening=false")

    def prepare(self, ids: np.ndarray) -> None:
        """Where training then changes nothing, the source still holds these features, and no pass is added."""
        if hasattr(self.classifier, "classes_"):
            self.before, self.versions_before = self._embed(self._drift_samples(ids)), self._versions()

    def follow(self, ids: np.ndarray) -> None:
        before, self.before = self.before, None
        if before is not None and self._versions() != self.versions_before:
            samples = self._drift_samples(ids)
            self.classifier.transport(before, self._embed(samples), self.source.labels(samples))

    def add(self, task: int, ids: np.ndarray) -> None:
        NodeCache.of(self.shared).partial_fit(self.classifier, self._embed(ids), self.labels(ids))

    def forget(self, removal: Removal) -> None:
        classifier, labels = self.classifier, self.source.labels(removal.ids)
        self.anchors = {label: ids for label, ids in self.anchors.items() if label not in removal.labels}
        if removal.is_exact:
            classifier.forget(removal.labels, self._embed(removal.ids), labels)
            return
        if len(labels):  # Their features are only near those that the scatter holds, so the rest is made valid again.
            classes, rows = rows_by_label(labels, len(labels))
            share = added_scatter(as_array(self._embed(removal.ids)), rows, [None] * len(rows))
            values, vectors = np.linalg.eigh(classifier.scatter_ - share)
            classifier.forget(classes)
            if hasattr(classifier, "classes_") and degrees_of_freedom(classifier.manifolds_.values()):
                root = vectors * np.sqrt(values.clip(min=0))
                classifier.scatter_ = root @ root.T
        classifier.forget(set(removal.labels) - set(labels.tolist()))

    def constants(self) -> Iterable[object]:
        return getattr(self.classifier, "manifolds_", {}).values()

    def scores(self, queries: Queries) -> Tensor:
        class_scores = self.scorer or self.classifier.class_scores
        return class_scores(self.combine(queries.features[:, self.segments]))

    def segments_read(self, task: int, newest: int) -> Sequence[int]:
        first = 0 if self.settings.hcsoinn_w_features == "mean_of_all" else self.source.space(0).start
        return range(first, self.source.space(newest).stop)

    @property
    def segments(self) -> Sequence[int]:
        return self.segments_read(0, len(self.source.tasks) - 1)

    def combine(self, features: Tensor) -> Tensor:
        """From [n, its segments, width] to the one vector that the classifier sees for each image."""
        return features.flatten(1) if self.concatenates else features.mean(dim=1)

    def export_bytes(self) -> int:
        """A float32 row for each node, and for each axis of a class's spread."""
        width = self.classifier.n_features_in_
        return 4 * width * int(self.classifier.n_nodes_.sum() + self.classifier.n_clusters_.clip(max=width).sum())

    def prepare_export(self) -> None:
        self.scorer = self.classifier.scorer()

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

    def _drift_samples(self, ids: np.ndarray) -> np.ndarray:
        """The images that show the drift: the task's own, and the anchors."""
        return np.concatenate([ids, *self.anchors.values()])

    def _embed(self, ids: np.ndarray) -> Tensor:
        return self.combine(self.source.features(ids, self.segments))

    def _versions(self) -> dict[int, int]:
        return {segment: self.source.versions[segment] for segment in self.segments}


class AnchoredHead(WhitenedHead):
    """HC-SOINN-W+STAR: a few stored images of each class, chosen by herding, join those that show the drift."""

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.images_per_class = self.settings.star_anchors_per_class

    def add(self, task: int, ids: np.ndarray) -> None:
        super().add(task, ids)
        ids = self.shared.storable(ids)
        labels = self.source.labels(ids)
        for label in np.unique(labels).tolist():
            candidates = np.concatenate([self.anchors.get(label, ids[:0]), ids[labels == label]])
            features = self._embed(candidates)
            mean = features.new_tensor(self.classifier.manifold(label).mean)
            self.anchors[label] = candidates[herd(features, mean, self.settings.star_anchors_per_class)]
