"""The nearest-class-mean classifier: the paper's baseline head, and the prototypes of methods that keep them."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.utils.storage.state import State


def cosines(features: Tensor, prototypes: Tensor) -> Tensor:
    """[n, width] and [m, width] → [n, m]"""
    return F.normalize(features, dim=1) @ F.normalize(prototypes, dim=1).T


class NCM(nn.Module):
    """Cosine to the mean of each class's raw features. Labels are integers; rows and columns follow `classes`."""

    classes: Tensor
    counts: Tensor
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("classes", torch.empty(0, dtype=torch.long))
        self.register_buffer("counts", torch.empty(0, dtype=torch.long))
        self.register_buffer("sums", torch.empty(0, dtype=torch.float64))

    @property
    def means(self) -> Tensor:
        return (self.sums / self.counts[:, None]).float()

    def partial_fit(self, features: Tensor, labels: Tensor) -> None:
        """Add samples of new or known classes."""
        self.to(features.device)
        self.classes, rows = torch.cat([self.classes, labels]).unique(return_inverse=True)
        counts, sums = torch.cat([self.counts, torch.ones_like(labels)]), torch.cat([self.sums, features.double()])
        self.counts = counts.new_zeros(len(self.classes)).index_add_(0, rows, counts)
        self.sums = sums.new_zeros(len(self.classes), sums.shape[1]).index_add_(0, rows, sums)

    def class_scores(self, features: Tensor) -> Tensor:
        return cosines(features, self.means)

    def state(self) -> State:
        return {"classes": self.classes, "counts": self.counts, "sums": self.sums}

    def restore(self, state: State) -> Self:
        self.classes, self.counts, self.sums = (torch.as_tensor(state[name]) for name in ("classes", "counts", "sums"))
        return self
