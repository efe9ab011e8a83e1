"""The one memory of the rehearsal methods: for each class, the training images that herding chose."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.utils.herding import herd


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
