"""The k-NN classifier of the paper's code: every training feature is kept, and votes with weight 1 / distance."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.chunks import row_chunks
from hcsoinn.utils.classifiers.base import IncrementalClassifier

PAIRS = 2**24  # distances held at a time


class KNN(IncrementalClassifier):
    """The `k` nearest features vote, or all of them. A class with no vote scores minus the distance of its nearest."""

    bank: Tensor  # [samples, width]
    labels: Tensor

    def __init__(self, k: int | None, metric: Literal["euclidean", "cosine"]) -> None:
        super().__init__()
        self.k, self.metric = k, metric
        self.register_buffer("bank", torch.empty(0))
        self.register_buffer("labels", torch.empty(0, dtype=torch.long))

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.bank, self.labels = torch.cat([self.bank, features]), torch.cat([self.labels, labels])

    def solve(self) -> tuple[Tensor, Tensor]:
        """The classes, and each sample's column."""
        return self.labels.unique(return_inverse=True)

    def class_scores(self, features: Tensor) -> Tensor:
        bank = self._points(self.bank)
        chunks = row_chunks(self._points(features), max(1, PAIRS // len(bank)))
        return torch.cat([self._vote(self._distances(chunk, bank)) for chunk in chunks]).float()

    def _points(self, features: Tensor) -> Tensor:
        """In float64, as a weight magnifies the rounding of a small distance."""
        return F.normalize(features.double(), dim=1) if self.metric == "cosine" else features.double()

    def _distances(self, points: Tensor, bank: Tensor) -> Tensor:
        return (1 - points @ bank.T).clamp_(min=0) if self.metric == "cosine" else torch.cdist(points, bank)

    def _vote(self, distances: Tensor) -> Tensor:
        classes, columns = self.solution
        columns, zeros = columns.expand_as(distances), distances.new_zeros(distances.shape[0], len(classes))
        nearest = zeros.scatter_reduce(1, columns, distances, "amin", include_self=False)
        if self.k:
            distances, voters = distances.topk(min(self.k, distances.shape[1]), largest=False)
            columns = columns.gather(1, voters)
        votes = zeros.scatter_add(1, columns, 1 / (distances + 1e-8))
        return votes.where(votes > 0, -nearest)
