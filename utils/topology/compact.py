"""HC-SOINN-W's classes in about half the bytes: clusters at half precision, and nodes at the features' scale only.

A class is rounded whenever it changes, so that packing it loses nothing.
"""

from dataclasses import replace

import numpy as np
import torch

from hcsoinn.utils.storage.state import State, as_array, split
from hcsoinn.utils.topology.manifold import Manifold, pack, unpack
from hcsoinn.utils.topology.sphere import unit


def rounded(manifold: Manifold) -> Manifold:
    return replace(manifold, nodes=unit(manifold.raw_nodes), centres=_expand(*_halve(manifold.centres)))


def pack_compact(manifolds: list[Manifold], scatter: np.ndarray) -> State:
    halves, scales = zip(*(_halve(each.centres) for each in manifolds), strict=True)
    state = pack(manifolds, without=("nodes", "centres"))
    triangle = scatter[np.tri(len(scatter), dtype=bool)]
    return state | {"half_centres": np.concatenate(halves), "scales": np.array(scales), "scatter": triangle}


def unpack_compact(state: State) -> tuple[list[Manifold], np.ndarray]:
    halves, scales = split(state["half_centres"], state["n_clusters"]), as_array(state["scales"]).tolist()
    nodes = [unit(raw) for raw in split(state["raw_nodes"], state["n_nodes"])]
    manifolds = unpack(state, nodes=nodes, centres=list(map(_expand, halves, scales, strict=False)))
    lower = np.tri(len(manifolds[0].mean), dtype=bool)
    scatter = np.empty(lower.shape)
    scatter[lower] = scatter.T[lower] = as_array(state["scatter"])
    return manifolds, scatter


def _halve(centres: np.ndarray) -> tuple[np.ndarray, float]:
    """As float16, in units of a power of two, which keeps any features within its range and rounds nothing."""
    scale = 2.0 ** int(np.frexp(max(centres.max(), -centres.min()))[1] - 14)
    return torch.from_numpy(centres / scale).half().numpy(), scale  # torch converts several times faster than NumPy


def _expand(halves: np.ndarray, scale: float) -> np.ndarray:
    return torch.from_numpy(halves).float().mul_(scale).numpy()
