"""Dual-view inference (section 4.1.3): one matrix product and a segmented maximum, on the queries' device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hcsoinn.utils.topology.inputs import check_lengths
from hcsoinn.utils.topology.sphere import unit

CHUNK = 2**24  # cosines held at a time


class Prototypes(NamedTuple):
    """Everything that a query is compared with."""

    vectors: torch.Tensor  # [classes + all nodes, width] unit: the means, then the nodes
    owners: torch.Tensor  # [all nodes] the class of each node


def stack_prototypes(
    means: np.ndarray, nodes: Sequence[np.ndarray], device: torch.device, dtype: torch.dtype
) -> Prototypes:
    """Put raw means [classes, width] and each class's unit nodes [k, width] on a device."""
    vectors = np.concatenate([unit(means), *nodes], dtype=np.float32)
    owners = np.repeat(np.arange(len(nodes)), [len(own) for own in nodes])
    return Prototypes(torch.from_numpy(vectors).to(device, dtype), torch.from_numpy(owners).to(device))


def dual_views(queries: torch.Tensor, prototypes: Prototypes) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The global and the local cosine of Eq. 7, each [chunk, classes], for one chunk of queries after another."""
    vectors, owners = prototypes
    n_classes = len(vectors) - len(owners)
    size = max(1, CHUNK // max(vectors.shape))
    buffer = vectors.new_empty(len(vectors) * min(size, len(queries)))
    for start in range(0, len(queries), size):
        chunk = queries[start : start + size].to(vectors.dtype)
        length = torch.linalg.vector_norm(chunk, dim=1)
        check_lengths(length.numpy(force=True), start)
        # With `out`, the product is also safe from a caller's autocast.
        products = torch.mm(vectors, chunk.T, out=buffer[: len(vectors) * len(chunk)].view(len(vectors), -1))
        to_means, to_nodes = products[:n_classes], products[n_classes:]  # [classes, chunk], [all nodes, chunk]
        to_nearest = torch.full_like(to_means, -torch.inf)
        to_nearest.scatter_reduce_(0, owners[:, None].expand_as(to_nodes), to_nodes, "amax")
        yield (to_means / length).T, (to_nearest / length).T
