"""EASE's way of scoring, which its heads follow too: each class is met in every segment, with a weight for each."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.classifiers.ncm import cosines


class Subspaces(NamedTuple):
    prototypes: Tensor  # [classes, segments, width]; synthetic in the segments that came after the class
    weights: Tensor  # [classes, segments]
    separate: bool  # a cosine in each segment; if not, one cosine over all of them

    def class_scores(self, features: Tensor) -> Tensor:
        return self._similarity(features, self.prototypes, self.weights)

    def match(self, features: Tensor, vectors: Tensor, labels: Tensor, space: range) -> Tensor:
        """Scores [n, m] for raw vectors [m, space × width] of one task's classes, as if they were its prototypes.

        In the segments that came later, each vector takes the synthetic prototype of its label.
        """
        known, weights = space.stop, self.weights[labels]
        own, later = vectors.unflatten(1, (known, -1)), self.prototypes[:, known:]
        if not self.separate or known == features.shape[1]:
            return self._similarity(features, torch.cat([own, later[labels]], dim=1), weights)
        classes, owners = labels.unique(return_inverse=True)  # the later terms are the same for a whole class
        shared = self._similarity(features[:, known:], later[classes], self.weights[classes, known:])
        return self._similarity(features[:, :known], own, weights[:, :known]) + shared[:, owners]

    def _similarity(self, features: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
        """Σ_j w_j cos(f_j, v_j) as one product: [n, segments, width] and [m, segments, width] → [n, m]."""
        if not self.separate:
            return cosines(features.flatten(1), (weights[..., None] * vectors).flatten(1))
        return F.normalize(features, dim=2).flatten(1) @ (weights[..., None] * F.normalize(vectors, dim=2)).flatten(1).T
