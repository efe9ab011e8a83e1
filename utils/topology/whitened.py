"""The classes of HC-SOINN-W, in the space where the pooled within-class covariance is the identity.

The equations W1 to W6 are those of docs/whitening.md. All of this is computed on the CPU, once after each change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.topology.manifold import Manifold
from hcsoinn.utils.topology.metric import NOISE, means_and_counts, sample_variance, whitening

SIGMAS = 3  # This many standard deviations of the noise in a class's score must stay below a typical score.


class LocalModel(NamedTuple):
    """What the local view needs of one class. A query's direction q is compared with it by q @ rows.T + offsets."""

    rows: Tensor  # [nodes + axes, width + 1] the nodes, then R times the axes A, where Σ_c⁻¹ = I − AᵀA
    offsets: Tensor  # [nodes + axes] zero for a node; for an axis, minus where the class's mean lies along it
    n_nodes: int
    log_det: float  # of Σ_c


class WhitenedSpace:
    """The metric and the whitened class means. A class's nodes and spread are whitened when they are asked for."""

    def __init__(self, manifolds: Sequence[Manifold], scatter: np.ndarray, dtype: torch.dtype) -> None:
        self.manifolds = manifolds
        raw_means, counts = means_and_counts(manifolds)
        matrix, centre = whitening(scatter, raw_means, counts), torch.from_numpy(raw_means.mean(axis=0))
        self.centre, self.matrix = centre.to(dtype), matrix.to(dtype)
        means = torch.from_numpy(raw_means).sub_(centre).to(dtype) @ self.matrix  # W1, [classes, width]
        squared_lengths = torch.linalg.vector_norm(means, dim=1).double().square()

        # W2. A centred mean holds the noise of its own samples, and through the centre some of every class's.
        n_classes, inverse_counts = len(manifolds), torch.from_numpy(1 / counts)
        noise_shares = (1 - 2 / n_classes) * inverse_counts + inverse_counts.mean() / n_classes  # e_c
        within = sample_variance(scatter, matrix, counts)  # v
        noise = within * noise_shares
        between = max(0.0, float((squared_lengths - noise).mean()))  # t

        # W3. The added coordinate keeps a direction for a mean that lies at the centre, as a lone class's does.
        total, from_origin = between + within, float((centre @ matrix).square().sum())
        if total <= NOISE**2 * from_origin:  # All samples are one point, so only its own length gives a scale.
            total = from_origin or 1
        self.height = (total / n_classes) ** 0.5  # h
        heights = self.height + within * (inverse_counts - inverse_counts.mean()) / (n_classes * self.height)  # h_c
        self.heights = heights.to(dtype)

        # W4. A mean is divided by the length that it would have without noise, as far as its direction can be trusted.
        signal_shares = torch.where(noise > 0, between / (between + noise), 1)
        true_lengths = (signal_shares * squared_lengths + self.height**2).sqrt()  # ℓ_c
        signal = between + self.height**2
        relative_noise = (min(1, within) * noise_shares * (signal + within)).sqrt() / signal
        reliability = 1 / (SIGMAS * relative_noise).clamp(min=1)  # k_c
        scales = reliability / true_lengths
        self.means = torch.cat([means, self.heights[:, None]], dim=1).mul_(scales.to(dtype)[:, None])  # u_c
        self.node_scales = (scales * (squared_lengths + self.height**2).sqrt()).to(dtype)  # f_c

        # W5. These lengths place the query and the means for the gain.
        self.query_length, self.radius = (signal + within) ** 0.5, float(true_lengths.mean())  # R and r
        self.radii = ((self.radius + true_lengths) / 2).to(dtype)  # r_c

    def local_model(self, index: int) -> LocalModel:
        """Whiten the nodes and the spread of one class."""
        manifold = self.manifolds[index]
        n_nodes = len(manifold.raw_nodes)
        raw = torch.cat([torch.from_numpy(manifold.raw_nodes) - self.centre, _deviations(manifold, self.centre.dtype)])
        nodes, deviations = (raw @ self.matrix).tensor_split([n_nodes])
        lengths = (nodes.square().sum(dim=1, keepdim=True) + self.height**2).sqrt()
        nodes = F.pad(nodes, (0, 1), value=float(self.heights[index])) * (self.node_scales[index] / lengths)
        # W6. A node of few samples is mostly noise, so it is drawn toward the mean: halfway, for a single sample.
        nodes = torch.lerp(self.means[index], nodes, manifold.n_samples / (manifold.n_samples + len(manifold.sizes)))
        axes, log_det = _spread(deviations, manifold.n_samples)
        axes = F.pad(axes, (0, 1))
        offsets = F.pad(-self.radii[index] * (axes @ self.means[index]), (n_nodes, 0))
        return LocalModel(torch.cat([nodes, self.query_length * axes]), offsets, n_nodes, log_det)


def _deviations(manifold: Manifold, dtype: torch.dtype) -> Tensor:
    """D of W5, before whitening. It is taken about the clusters' own mean, so that a single cluster has none."""
    centres, sizes = torch.from_numpy(manifold.centres).to(dtype), torch.from_numpy(manifold.sizes).to(dtype)
    return (centres - (sizes / sizes.sum()) @ centres) * sizes.sqrt()[:, None]


def _spread(deviations: Tensor, n_samples: int) -> tuple[Tensor, float]:
    """The axes and the log-determinant of Σ_c = I + DᵀD / (d + 3n), which is in W5, by Woodbury's identity."""
    width = deviations.shape[1]
    if len(deviations) > width:
        deviations = torch.linalg.qr(deviations, mode="r").R  # This has fewer rows, and the same DᵀD.
    scaled = deviations / (width + 3 * n_samples) ** 0.5  # A small class has noisy clusters, which count for less.
    inner = scaled @ scaled.T
    inner.diagonal().add_(1)
    factor = torch.linalg.cholesky(inner)
    return torch.linalg.solve_triangular(factor, scaled, upper=False), 2 * float(factor.diagonal().log().sum())
