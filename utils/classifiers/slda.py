"""SLDA's classifier, with its published settings."""

import torch
from torch import Tensor

from hcsoinn.utils.classifiers.base import IncrementalClassifier
from hcsoinn.utils.classifiers.ncm import NCM


class SLDA(IncrementalClassifier):
    """Streaming linear discriminant analysis (Hayes and Kanan, CVPR Workshops 2020), with an exact covariance."""

    EPSILON = 1e-4
    products: Tensor  # Σ xᵀx [width, width]

    def __init__(self) -> None:
        super().__init__()
        self.means = NCM()
        self.register_buffer("products", torch.zeros((), dtype=torch.float64))

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.means.partial_fit(features, labels)
        self.products = self.products + features.double().T @ features.double()

    def solve(self) -> tuple[Tensor, Tensor]:
        sums, counts = self.means.sums, self.means.counts
        means = sums / counts[:, None]
        covariance = (1 - self.EPSILON) * (self.products - means.T @ sums) / counts.sum()
        covariance.diagonal().add_(self.EPSILON)
        weights = torch.linalg.solve(covariance, means.T)
        return weights, -(means.T * weights).sum(dim=0) / 2

    def class_scores(self, features: Tensor) -> Tensor:
        weights, biases = self.solution
        return (features.double() @ weights + biases).float()
