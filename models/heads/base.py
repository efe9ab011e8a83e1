"""What a head is. It reads a feature source and gives classes. It never sees an image or influences training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hcsoinn.models.engine.source import FeatureSource, Queries
from hcsoinn.models.heads.settings import HeadSettings, HeadSpec
from hcsoinn.utils.classifiers.ncm import NCM
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.storage.state import State, count_bytes
from hcsoinn.utils.topology.metric import WIDEST


@dataclass
class Shared:
    """What the heads of one run have in common."""

    heads: dict[str, Head] = field(default_factory=dict)  # those made so far
    cache: dict[str, Any] = field(default_factory=dict)  # work that several of them would otherwise repeat
    # These two serve a saved model that is edited. A forgotten class keeps its label, and has no column in any scores.
    forgotten: set[int] = field(default_factory=set)
    storable: Callable[[np.ndarray], np.ndarray] = np.asarray  # of some ids, those whose pixels are at hand


class Removal(NamedTuple):
    """Classes that a head is to forget. Some may then be learned anew."""

    labels: list[int]
    ids: np.ndarray  # all the images of those of them whose features the source can give
    is_exact: bool  # whether those are all of them, with the very features that the head learned


def make_heads(source: FeatureSource, settings: HeadSettings) -> dict[str, Head]:
    """The heads that a config asks for, under the names that they have in the results."""
    shared = Shared()
    for spec in settings.head_specs(source.own_heads):
        module, _, name = spec.kind.home.partition(".")
        shared.heads[spec.name] = getattr(import_module(f"{__package__}.{module}"), name)(source, spec, shared)
    return shared.heads


def space_name(space: range) -> str:
    """Its key in a state."""
    return f"segments_{space.start}_{space.stop}"


class Head(ABC):
    """In each task: `prepare`, and after training `follow` the drift, `add` the new images and give `scores`."""

    reads_training_images = True
    reads_before_training = False  # whether `prepare` reads the task's images
    images_per_class: float = 0  # the most that it stores
    has_state = True  # if not, it can be rebuilt only from a record
    can_forget = True  # if not, a saved model builds it anew from all its embeddings

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        self.source, self.spec, self.settings, self.shared = source, spec, spec.settings, shared

    def prepare(self, ids: np.ndarray) -> None:  # noqa: B027
        """See the next task's images as they are before the learner grows and trains."""

    def follow(self, ids: np.ndarray) -> None:  # noqa: B027
        """Move what is known of the old classes to where the learner now puts them."""

    def add(self, task: int, ids: np.ndarray) -> None:  # noqa: B027
        """Learn images whose classes were new in the given task, which may be an earlier one."""

    def forget(self, removal: Removal) -> None:  # noqa: B027
        """Drop what `add` has learned of some classes."""

    @abstractmethod
    def scores(self, queries: Queries) -> Tensor:
        """[n, classes so far]"""

    @property
    def learns(self) -> bool:
        """If not, it only passes on the scores of the learner, or of other heads."""
        return type(self).add is not Head.add

    def constants(self) -> Iterable[object]:
        """Large objects that it replaces and never changes, which a copy of the head may therefore share."""
        return ()

    def segments_read(self, task: int, newest: int) -> Sequence[int]:
        """Those that it reads for an image of one task, once the network has been through the newest."""
        return self.source.space(task)

    def export_bytes(self) -> int:
        """The least that it will take in an exported file, if that is large and `prepare_export` takes long."""
        return 0

    def prepare_export(self) -> None:  # noqa: B027
        """Make `scores` plain tensor mathematics, which can be traced. The head must learn nothing afterwards."""

    def stored_images(self) -> set[int]:
        """The ids of the training images that the head will ask to have embedded again."""
        return set()

    def needed_images(self) -> set[int]:
        """Those, and the ones that the method rehearses."""
        return self.stored_images() | self.source.rehearsed_images()

    def state(self) -> State:
        """All that the head has learned, between two tasks."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        """Take up a `state`, in a fresh head whose source has been through the same tasks."""

    def facts(self) -> dict[str, Any]:
        """What the results tell of the head, beside its accuracy."""
        return {"stored_images": len(self.needed_images()), "bytes": count_bytes(self.state())}

    def check_width(self, segments: int, remedy: str) -> None:
        """For a head that holds a matrix as wide as the features, which are of this many segments."""
        if (width := segments * self.source.width) > WIDEST:
            raise UserError(f"{self.spec.name} takes features up to {WIDEST} wide, and these are {width}; {remedy}")

    def labels(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(self.source.labels(ids)).to(self.source.device, torch.long)


class OwnHead(Head):
    """A classifier of the method's own, which learns with the learner."""

    reads_training_images = False

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.classifier = spec.options.get("of", spec.type)
        if self.classifier not in source.own_heads:
            raise UserError(f"heads: this method has no {self.classifier}; its own are {', '.join(source.own_heads)}")

    def scores(self, queries: Queries) -> Tensor:
        return queries.own_scores(self.classifier)


class PerSpaceHead[Classifier](Head):
    """A classifier for each space: one in all for most methods, and one for each task for EASE and CL-LoRA."""

    can_forget = False

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.classifiers: dict[range, Classifier] = {}

    @abstractmethod
    def make(self) -> Classifier: ...

    @abstractmethod
    def fit(self, space: range, features: Tensor, labels: Tensor) -> None:
        """Add features [n, space × width] to the classifier of a space."""

    @abstractmethod
    def space_scores(self, space: range, features: Tensor) -> Tensor:
        """[n, all segments, width] → [n, the classes of this space]"""

    def add(self, task: int, ids: np.ndarray) -> None:
        space = self.source.space(task)
        if space not in self.classifiers:  # in the order of the tasks, also when an edit brings an earlier one back
            self.classifiers = dict(sorted([*self.classifiers.items(), (space, self.make())], key=lambda s: s[0].stop))
        self.fit(space, self.source.features(ids, space).flatten(1), self.labels(ids))

    def scores(self, queries: Queries) -> Tensor:
        return torch.cat([self.space_scores(space, queries.features) for space in self.classifiers], dim=1)

    def state(self) -> State:
        parts: dict[range, Any] = self.classifiers
        return {"classifiers": {space_name(space): part.state() for space, part in parts.items()}}

    def restore(self, state: State) -> None:
        tasks = [task for task, own in enumerate(self.source.tasks) if not self.shared.forgotten.issuperset(own)]
        for space in dict.fromkeys(map(self.source.space, tasks)):
            part: Any = self.make()
            part.restore(state["classifiers"][space_name(space)])
            if isinstance(part, nn.Module):
                part.to(self.source.device)
            self.classifiers[space] = part


class MeanHead(PerSpaceHead[NCM]):
    """NCM: the cosine to each class's mean."""

    can_forget = True

    def make(self) -> NCM:
        return NCM()

    def forget(self, removal: Removal) -> None:
        for means in self.classifiers.values():
            forget_means(means, removal.labels)
        self.classifiers = {space: means for space, means in self.classifiers.items() if len(means.classes)}

    def fit(self, space: range, features: Tensor, labels: Tensor) -> None:
        self.classifiers[space].partial_fit(features, labels)

    def space_scores(self, space: range, features: Tensor) -> Tensor:
        return mean_scores(self.classifiers[space], self.source, space, features)


def in_space(features: Tensor, space: range) -> Tensor:
    """[n, all segments, width] → [n, space × width]"""
    return features[:, space.start : space.stop].flatten(1)


def forget_means(means: NCM, labels: list[int]) -> None:
    kept = ~torch.isin(means.classes, means.classes.new_tensor(labels))
    means.restore({name: rows[kept] for name, rows in means.state().items()})


def mean_scores(means: NCM, source: FeatureSource, space: range, features: Tensor) -> Tensor:
    if subspaces := source.subspaces():
        return subspaces.match(features, means.means, means.classes, space)
    return means.class_scores(in_space(features, space))
