"""The strongest published heads for frozen features, with their published settings.

Labels are integers, and columns of scores follow them, ascending. All three keep sums, so they learn new classes and
more samples of known ones alike. None follows a drift of the features.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.utils.ncm import NCM
from hcsoinn.utils.state import State

BLOCK = 4096  # samples lifted at a time
TRIAL = 10_000  # the most samples on which RanPAC tries its ridges, which takes cubic time


class Rival(nn.Module, ABC):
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


class RanPAC(Rival):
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
        return torch.cat([self.lift(block) @ self.solution for block in features.float().split(BLOCK)])


class SLDA(Rival):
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


class FeCAM(Rival):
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
        """The Cholesky factor of each class's correlation matrix."""
        factors = []
        for scatter in self.scatters:
            shrunk = scatter.clone()
            shrunk.diagonal().add_(float(scatter.diagonal().mean()) or 1)  # a class of one sample gets the identity
            deviations = shrunk.diagonal().sqrt()
            factors.append(torch.linalg.cholesky(shrunk / deviations.outer(deviations)))
        return factors

    def class_scores(self, features: Tensor) -> Tensor:
        units = F.normalize(features.float(), dim=1)
        distances = [
            torch.linalg.solve_triangular(factor, (units - mean).T, upper=False).square().sum(dim=0)
            for factor, mean in zip(self.solution, F.normalize(self.means.means, dim=1), strict=True)
        ]
        return -torch.stack(distances, dim=1)


RIVALS: dict[str, type[Rival]] = {"RanPAC": RanPAC, "SLDA": SLDA, "FeCAM": FeCAM}
