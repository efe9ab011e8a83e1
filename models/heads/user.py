"""The `Head` of a user's file as a head of any method. docs/adding-a-head.md describes what the file holds."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hcsoinn.models.engine.source import FeatureSource
from hcsoinn.models.heads.base import PerSpaceHead, Shared, in_space
from hcsoinn.models.heads.settings import HeadSpec
from hcsoinn.utils.config.code import import_file
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.storage.state import State, as_array


class UserHead(PerSpaceHead[Any]):
    """Each space has an instance of the user's class, which sees that space's labels counted from 0.

    It is given copies of the features, so whatever it does to them, no other head is affected.
    """

    def __init__(self, source: FeatureSource, spec: HeadSpec, shared: Shared) -> None:
        super().__init__(source, spec, shared)
        self.head_class: Any = vars(import_file(spec.type)).get("Head", object)
        for method in ("partial_fit", "class_scores"):
            if not hasattr(self.head_class, method):
                raise UserError(f"heads: {spec.type} must define a class Head with the method {method}")
        try:
            inspect.signature(self.head_class).bind(**spec.options)
        except TypeError as error:
            raise UserError(f"heads: the options do not fit the Head of {spec.type}: {error}") from None
        self.reads_before_training = hasattr(self.head_class, "transport")
        self.has_state = hasattr(self.head_class, "state") and hasattr(self.head_class, "restore")
        self.before: dict[range, tuple[Tensor, list[int]]] = {}  # a space's features and versions before training

    def make(self) -> Any:
        head = self._call(partial(self.head_class, **self.spec.options), task=0)
        return head.to(self.source.device) if isinstance(head, nn.Module) else head

    def prepare(self, ids: np.ndarray) -> None:
        if self.reads_before_training:
            self.before = {space: (self._embed(ids, space), self._versions(space)) for space in self.classifiers}

    def follow(self, ids: np.ndarray) -> None:
        for space, (before, versions) in self.before.items():
            if versions != self._versions(space):
                after, labels = self._embed(ids, space), self._counted(self.labels(ids), space)
                self._call(self.classifiers[space].transport, before, after, labels)
        self.before = {}

    def fit(self, space: range, features: Tensor, labels: Tensor) -> None:
        self._call(self.classifiers[space].partial_fit, features, self._counted(labels, space))

    def space_scores(self, space: range, features: Tensor) -> Tensor:
        scores = torch.as_tensor(self._call(self.classifiers[space].class_scores, in_space(features, space)))
        expected = [features.shape[0], len(set(self._classes(space)) - self.shared.forgotten)]
        if list(scores.shape) != expected:
            raise UserError(f"{self.spec.type}: class_scores gave the shape {list(scores.shape)}, and not {expected}")
        if not torch.compiler.is_exporting() and scores.isnan().any():
            raise UserError(f"{self.spec.type}: class_scores gave NaN")
        return scores.detach().to(features.device)

    def state(self) -> State:
        return super().state() if self.has_state else {}

    def restore(self, state: State) -> None:
        super().restore(_on_device(state, self.source.device))

    def facts(self) -> dict[str, Any]:
        facts = super().facts() | ({} if self.has_state else {"bytes": None})
        if all(hasattr(part, "n_nodes_") for part in self.classifiers.values()):
            facts["nodes"] = [count for part in self.classifiers.values() for count in as_array(part.n_nodes_).tolist()]
        return facts

    def _call(self, method: Any, *tensors: Tensor, task: int | None = None) -> Any:
        """The head may train by gradient. It has random numbers of its own, so a rescore repeats them."""
        device = self.source.device
        with torch.enable_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(self.source.seed * 100_003 + (len(self.source.tasks) if task is None else task))
            return method(*(tensor.clone() for tensor in tensors))

    def _counted(self, labels: Tensor, space: range) -> Tensor:
        """From the space's first class, and without the classes that a saved model has forgotten."""
        start = self._classes(space).start
        gaps = labels.new_tensor(sorted(label for label in self.shared.forgotten if label >= start))
        return labels - start - torch.searchsorted(gaps, labels)

    def _classes(self, space: range) -> range:
        own = [classes for task, classes in enumerate(self.source.tasks) if self.source.space(task) == space]
        return range(own[0].start, own[-1].stop)

    def _embed(self, ids: np.ndarray, space: range) -> Tensor:
        return self.source.features(ids, space).flatten(1)

    def _versions(self, space: range) -> list[int]:
        return [self.source.versions[segment] for segment in space]


def _on_device(state: Any, device: torch.device) -> Any:
    if isinstance(state, dict):
        return {key: _on_device(value, device) for key, value in state.items()}
    if isinstance(state, list):
        return [_on_device(value, device) for value in state]
    return state.to(device, copy=True) if isinstance(state, Tensor) else state
