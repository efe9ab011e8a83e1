"""The two views of HC-SOINN-W, in the space where the pooled within-class covariance is the identity.

There a class's clusters show along which directions it spreads more than classes do on the whole. With D their
deviations from the mean, each weighted by the root of its size, the class's covariance is taken as I + DᵀD / κ.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.topology.inputs import SHORTEST, check_lengths
from hcsoinn.utils.topology.manifold import Manifold
from hcsoinn.utils.topology.metric import whitening
from hcsoinn.utils.topology.scoring import CHUNK

ALPHA = 0.85  # the default
GROUP = 64  # classes whitened at a time


class Whitened(NamedTuple):
    """Everything that a query is compared with."""

    centre: Tensor  # [width] the mean of the class means
    matrix: Tensor  # [width, width] w(x) = (x − centre) @ matrix
    radius: float  # r, the mean length of w(μ)
    radii: Tensor  # [classes] halfway from r to the class's own: the noise in a small class's mean lengthens it
    means: Tensor  # [classes, width] unit
    nodes: Tensor  # [all nodes, width] unit
    n_nodes: Tensor  # [classes]
    axes: Tensor  # [all axes, width] a class's inverse covariance is I − axesᵀ axes
    n_axes: Tensor  # [classes]
    offsets: Tensor  # [all axes] where the class's mean lies along each, once at the class's radius
    volumes: Tensor  # [classes] the log-determinant of the class's covariance

    def views(self, queries: Tensor, alpha: float) -> Iterator[tuple[Tensor, Tensor]]:
        """The global and the local view, each [chunk, classes], for one chunk of queries after another.

        The global view is the cosine to the mean. The local one is the cosine to the nearest node, plus the gain in
        log-likelihood from the class's own covariance, weighted to count as much in the score as the mean does.
        Above the default α that weight fades, and at 1 the means are alone.
        """
        weight = min(alpha, ALPHA) / (1 - min(alpha, ALPHA))
        longer, costs = self.radii - self.radius, (self.radii**2 - self.radius**2 + self.volumes) / 2
        size = max(1, CHUNK // max(self.axes.shape))
        for start in range(0, len(queries), size):
            chunk = queries[start : start + size].to(self.matrix.dtype)
            check_lengths(torch.linalg.vector_norm(chunk, dim=1).numpy(force=True), start)
            with torch.autocast(chunk.device.type, enabled=False):
                points = ((chunk - self.centre) @ self.matrix).T  # [width, chunk]
                length = torch.linalg.vector_norm(points, dim=0)
                directions = points / length.clamp(min=SHORTEST)
                to_mean = self.means @ directions
                to_node = torch.segment_reduce(self.nodes @ directions, "max", lengths=self.n_nodes)
                along = torch.addmm(self.offsets[:, None], self.axes, points, beta=-1).square_()
            gain = torch.segment_reduce(along, "sum", lengths=self.n_axes) / 2
            gain += longer[:, None] * length * to_mean - costs[:, None]
            yield to_mean.T, (to_node + weight * gain / (length * self.radius).clamp(min=1)).T


def whiten(manifolds: list[Manifold], scatter: np.ndarray, device: torch.device, dtype: torch.dtype) -> Whitened:
    """Factor the scatter, and put the whitened classes on a device."""

    def place(*arrays: np.ndarray) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(device, dtype)

    raw_means = np.stack([each.mean for each in manifolds])
    centre = place(raw_means.mean(axis=0))
    matrix = whitening(scatter, manifolds).to(device, dtype)
    nodes, spreads = [], []
    with torch.autocast(device.type, enabled=False):
        means = place(raw_means - raw_means.mean(axis=0)) @ matrix
        lengths, means = torch.linalg.vector_norm(means, dim=1), F.normalize(means, dim=1)
        radius, radii = lengths.mean().item(), (lengths + lengths.mean()) / 2
        for start in range(0, len(manifolds), GROUP):
            group = manifolds[start : start + GROUP]
            nodes.append(F.normalize((place(*(each.raw_nodes for each in group)) - centre) @ matrix, dim=1))
            deviations = (place(*map(_deviations, group)) @ matrix).split([len(each.sizes) for each in group])
            spreads += [_spread(own, each.n_samples) for own, each in zip(deviations, group, strict=True)]
        axes, volumes = zip(*spreads, strict=True)
        offsets = torch.cat([own @ mean for own, mean in zip(axes, radii[:, None] * means, strict=True)])
    n_nodes = torch.tensor([len(each.raw_nodes) for each in manifolds], device=device)
    n_axes = torch.tensor([len(own) for own in axes], device=device)
    return Whitened(
        centre,
        matrix,
        radius,
        radii,
        means,
        torch.cat(nodes),
        n_nodes,
        torch.cat(axes),
        n_axes,
        offsets,
        torch.stack(volumes),
    )


def _deviations(manifold: Manifold) -> np.ndarray:
    """D before whitening. It is taken about the clusters' own mean, so that a single cluster has none."""
    sizes = manifold.sizes.astype(np.float32)
    return (manifold.centres - (sizes / sizes.sum()) @ manifold.centres) * np.sqrt(sizes)[:, None]


def _spread(deviations: Tensor, n_samples: int) -> tuple[Tensor, Tensor]:
    """The axes and the log-determinant of I + DᵀD / κ, by Woodbury's identity."""
    width = deviations.shape[1]
    if len(deviations) > width:
        deviations = torch.linalg.qr(deviations, mode="r").R  # fewer rows, and the same DᵀD
    scaled = deviations / (width + 3 * n_samples) ** 0.5  # κ: a small class has noisy clusters, and counts for less
    inner = scaled @ scaled.T
    inner.diagonal().add_(1)
    factor = torch.linalg.cholesky(inner)
    return torch.linalg.solve_triangular(factor, scaled, upper=False), 2 * factor.diagonal().log().sum()
