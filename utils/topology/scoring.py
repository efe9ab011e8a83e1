"""Dual-view inference (section 4.1.3), as modules of plain tensor mathematics. The input checks stay outside them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hcsoinn.utils.topology.inputs import check_lengths
from hcsoinn.utils.topology.manifold import Manifold
from hcsoinn.utils.topology.sphere import unit

CHUNK = 2**22  # numbers held in one tensor while scoring
BLOCK = 4096  # nodes compared with the queries at a time


class Scorer(nn.Module, ABC):
    """Scores features [n, width] against a classifier as it was when this was made. No row depends on another."""

    footprint: int  # the most numbers that one query takes in any tensor

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, features: Tensor) -> Tensor:
        """Eq. 7, [n, classes]."""
        global_view, local_view = self.views(features)
        return torch.lerp(local_view, global_view, self.alpha)

    @abstractmethod
    def views(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The global and the local view, each [n, classes]."""


class CosineScorer(Scorer):
    """The paper's views: the cosine to each class's mean, and to its nearest node."""

    means: Tensor  # [classes, width] unit
    nodes: Tensor  # [all nodes, width] unit
    owners: Tensor  # [all nodes] the class of each node

    def __init__(self, manifolds: Sequence[Manifold], alpha: float, dtype: torch.dtype) -> None:
        super().__init__(alpha)
        means, nodes = np.stack([each.mean for each in manifolds]), [each.nodes for each in manifolds]
        owners = np.repeat(np.arange(len(nodes), dtype=np.int64), [len(own) for own in nodes])
        self.register_buffer("means", torch.from_numpy(unit(means)).to(dtype))
        self.register_buffer("nodes", torch.from_numpy(np.concatenate(nodes)).to(dtype))
        self.register_buffer("owners", torch.from_numpy(owners))
        # Each block is a run of nodes and the classes that own them. A class's nodes are never split between blocks.
        starts = np.unique(np.searchsorted(owners, owners[::BLOCK])).tolist()
        self.blocks = [
            (start, stop, int(owners[start]), int(owners[stop - 1] - owners[start] + 1))
            for start, stop in zip(starts, [*starts[1:], len(owners)], strict=True)
        ]
        self.footprint = max(*means.shape, *(stop - start for start, stop, _, _ in self.blocks))

    def views(self, features: Tensor) -> tuple[Tensor, Tensor]:
        directions = (features / torch.linalg.vector_norm(features, dim=1, keepdim=True)).T  # [width, n]
        to_nearest = []
        for start, stop, first_class, n_classes in self.blocks:
            cosines = self.nodes[start:stop] @ directions  # [nodes, n]
            owners = (self.owners[start:stop, None] - first_class).expand_as(cosines)
            lowest = cosines.new_full((n_classes, cosines.shape[1]), -2)
            to_nearest.append(lowest.scatter_reduce(0, owners, cosines, "amax"))
        return (self.means @ directions).T, torch.cat(to_nearest).T


def checked_chunks(queries: Tensor, dtype: torch.dtype, footprint: int) -> Iterator[Tensor]:
    """Queries [n, width] in chunks of bounded memory. A row without a direction is refused."""
    size = max(1, CHUNK // footprint)
    for start in range(0, len(queries), size):
        chunk = queries[start : start + size].to(dtype)
        check_lengths(torch.linalg.vector_norm(chunk, dim=1).numpy(force=True), start)
        yield chunk
