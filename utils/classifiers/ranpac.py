"""RanPAC's classifier, with its published settings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.chunks import row_chunks
from hcsoinn.utils.classifiers.base import IncrementalClassifier

BLOCK = 4096  # samples lifted at a time
TRIAL = 10_000  # the most samples on which RanPAC tries its ridges, which takes cubic time


class RanPAC(IncrementalClassifier):
    """Ridge regression on random ReLU features (McDonnell et al., NeurIPS 2023), without first-task adaptation."""

    projection: Tensor  # W [width, M]
    gram: Tensor  # G [M, M]
    classes: Tensor
    sums: Tensor  # Qᵀ [classes, M]
    ridge: Tensor  # λ

    def __init__(self, size: int = 10_000) -> None:
        super().__init__()
        self.size = size
        for name in ("projection", "gram", "sums", "ridge"):
            self.register_buffer(name, torch.empty(0))
        self.register_buffer("classes", torch.empty(0, dtype=torch.long))

    def lift(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu_()

    def learn(self, features: Tensor, labels: Tensor) -> None:
        if not len(self.classes):
            generator = torch.Generator().manual_seed(0)
            self.projection = torch.randn(features.shape[1], self.size, generator=generator).to(features.device)
            self.gram, self.sums = features.new_zeros(self.size, self.size), features.new_zeros(0, self.size)
        gram, n_known = self.gram.clone(), len(self.classes)  # a state that was handed over stays as it was
        self.classes, rows = torch.cat([self.classes, labels]).unique(return_inverse=True)
        sums = self.sums.new_zeros(len(self.classes), self.size).index_copy_(0, rows[:n_known], self.sums)
        for block, own in zip(features.split(BLOCK), rows[n_known:].split(BLOCK), strict=True):
            lifted = self.lift(block)
            gram.addmm_(lifted.T, lifted)
            sums.addmm_(F.one_hot(own, len(sums)).T.float(), lifted)
        self.gram, self.sums = gram, sums
        floor = torch.finfo().eps * float(gram.trace())  # any smaller λ is lost in G's rounding
        is_task = not n_known or len(self.classes) > n_known + 1  # a few more images, or one class, cannot choose λ
        self.ridge = self._choose_ridge(features, labels, floor) if is_task else self.ridge.clamp(min=floor)

    def _choose_ridge(self, features: Tensor, labels: Tensor, floor: float) -> Tensor:
        """The λ of least squared error on a fifth of these samples. One decomposition of the rest serves every λ."""
        ridges = torch.logspace(-8, 8, 17, dtype=torch.float64, device=features.device).clamp(min=floor)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:TRIAL]
        lifted, targets = self.lift(features[order]).double(), F.one_hot(labels.unique(return_inverse=True)[1])[order]
        fit, held = slice(int(0.8 * len(order))), slice(int(0.8 * len(order)), None)
        values, vectors = torch.linalg.eigh(lifted[fit] @ lifted[fit].T)
        left, right = lifted[held] @ lifted[fit].T @ vectors, vectors.T @ targets[fit].double()
        errors = [(left / (values + ridge) @ right - targets[held]).square().sum() for ridge in ridges]
        return ridges[torch.stack(errors).argmin()].float()

    def solve(self) -> Tensor:
        shrunk = self.gram.clone()
        shrunk.diagonal().add_(self.ridge)
        return torch.linalg.solve(shrunk, self.sums.T)

    def class_scores(self, features: Tensor) -> Tensor:
        return torch.cat([self.lift(block) @ self.solution for block in row_chunks(features.float(), BLOCK)])
