"""What the classifiers that solve for their weights share.

Labels are integers, and columns of scores follow them, ascending. They learn new classes and more samples of known
ones alike. None follows a drift of the features.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from hcsoinn.utils.storage.state import State


class IncrementalClassifier(nn.Module, ABC):
    """Its buffers are all that it has learned. What scoring needs is solved on first use after a change."""

    def partial_fit(self, features: Tensor, labels: Tensor) -> None:
        self.to(features.device)
        self.learn(features.float(), labels)
        vars(self).pop("solution", None)

    @abstractmethod
    def learn(self, features: Tensor, labels: Tensor) -> None: ...

    @abstractmethod
    def solve(self) -> Any: ...

    @abstractmethod
    def class_scores(self, features: Tensor) -> Tensor: ...

    @cached_property
    def solution(self) -> Any:
        return self.solve()

    def state(self) -> State:
        return dict(self.state_dict())

    def restore(self, state: State) -> Self:
        for path in self.state_dict():  # the buffers grow, so `load_state_dict` would refuse their shapes
            owner, _, name = path.rpartition(".")
            setattr(self.get_submodule(owner), name, torch.as_tensor(state[path]))
        vars(self).pop("solution", None)
        return self
