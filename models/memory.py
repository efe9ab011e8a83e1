"""The one memory of the rehearsal methods: for each class, the training images that herding chose."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from hcsoinn.models.settings import Settings
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.herding import herd


class MemorySettings(Settings):
    fixed_memory: bool = False  # true: memory_per_class for each class. false: all classes share memory_size
    memory_size: NonNegativeInt = 2000
    memory_per_class: PositiveInt | None = 20

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        self.quota(1)
        return self

    def check_classes(self, n_classes: int) -> None:
        self.quota(n_classes)

    def quota(self, n_classes: int) -> int:
        """How many images a class may keep."""
        if self.fixed_memory:
            if self.memory_per_class is None:
                raise UserError("memory_per_class: fixed_memory needs a number here")
            return self.memory_per_class
        if self.memory_size < n_classes:
            raise UserError(f"memory_size: {self.memory_size} is less than one image a class; raise it")
        return self.memory_size // n_classes


class Memory(nn.Module):
    """Image ids, class by class. Within a class they are in the order of herding, so any first few stand for it."""

    ids: Tensor
    labels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ids", torch.empty(0, dtype=torch.long))
        self.register_buffer("labels", torch.empty(0, dtype=torch.long))

    def choose(self, ids: Tensor, labels: Tensor, features: Tensor, quota: int) -> None:
        """Herd the classes in `labels` afresh from these candidates [n, width], and cut the others to the quota."""
        kept = {label: self.ids[self.labels == label][:quota] for label in self.labels.unique().tolist()}
        for label in labels.unique().tolist():
            units = F.normalize(features[labels == label], dim=1)
            kept[label] = ids[labels == label][herd(units, units.mean(dim=0), quota)]
        self.ids = torch.cat(list(kept.values()))
        self.labels = torch.cat([torch.full_like(own, label) for label, own in kept.items()])
