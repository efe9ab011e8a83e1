"""FeCAM's classifier, with its published settings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.classifiers.base import IncrementalClassifier
from hcsoinn.utils.classifiers.ncm import NCM


class FeCAM(IncrementalClassifier):
    """Mahalanobis distance under each class's own shrunk correlation matrix (Goswami et al., NeurIPS 2023).

    As in its scripts for a ViT on CIFAR-100: unit features, γ₁ = 1, γ₂ = 0, and no Tukey transform.
    """

    scatters: Tensor  # [classes, width, width]

    def __init__(self) -> None:
        super().__init__()
        self.means = NCM()
        self.register_buffer("scatters", torch.empty(0))

    def learn(self, features: Tensor, labels: Tensor) -> None:
        units, known = F.normalize(features, dim=1), self.means.classes.tolist()
        scatters = dict(zip(known, self.scatters, strict=True))
        for label in labels.unique().tolist():
            own = units[labels == label]
            deviations = own - own.mean(dim=0)
            scatter = deviations.T @ deviations
            if label in scatters:  # Chan's update
                row = known.index(label)
                count, gap = self.means.counts[row], own.mean(dim=0) - self.means.means[row]
                scatter += scatters[label] + count * len(own) / (count + len(own)) * gap.outer(gap)
            scatters[label] = scatter
        self.means.partial_fit(units, labels)
        self.scatters = torch.stack([scatters[label] for label in self.means.classes.tolist()])

    def solve(self) -> list[Tensor]:
        """For each class, the inverse of the Cholesky factor of its correlation matrix."""
        inverses = []
        for scatter in self.scatters:
            shrunk = scatter.clone()
            shrunk.diagonal().add_(float(scatter.diagonal().mean()) or 1)  # a class of one sample gets the identity
            deviations = shrunk.diagonal().sqrt()
            factor = torch.linalg.cholesky(shrunk / deviations.outer(deviations))
            inverses.append(torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False))
        return inverses

    def class_scores(self, features: Tensor) -> Tensor:
        units = F.normalize(features.float(), dim=1)
        distances = [
            ((units - mean) @ inverse.T).square().sum(dim=1)
            for inverse, mean in zip(self.solution, F.normalize(self.means.means, dim=1), strict=True)
        ]
        return -torch.stack(distances, dim=1)
