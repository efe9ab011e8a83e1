"""CL-LoRA's low-rank updates (He, Duan and Zhu, CVPR 2025), on a block's q, k and v projections."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.backbone.vit import Hook, Hooks
from hcsoinn.utils.errors import UserError


class LoRA(nn.Module):
    """s · A B u for each of the P projections that `targets` flags. B has orthonormal rows, and A starts at zero."""

    placement: Tensor

    def __init__(self, width: int, rank: int, targets: Sequence[int]) -> None:
        super().__init__()
        if rank > width:
            raise UserError(f"ffn_num: a LoRA's rank is at most the backbone's width, {width}")
        count = sum(targets)
        # The draws are uniform, so the first row lies near the all-ones vector: `orthogonal_` is another recipe.
        self.down = nn.Parameter(torch.linalg.qr(torch.rand(count, width, rank)).Q.mT.contiguous())  # B: [P, r, D]
        self.up = nn.Parameter(torch.zeros(count, width, rank))  # A: [P, D, r]
        self.register_buffer("placement", torch.eye(3)[:, torch.tensor(targets).bool()], persistent=False)  # [3, P]

    def forward(self, u: Tensor, scales: Tensor | None = None) -> Tensor:
        """u [B, N, D] and the scales s of q, k and v → [B, N, 3D]"""
        placement = self.placement if scales is None else scales[:, None] * self.placement
        up = torch.einsum("tp,pdr->tdpr", placement, self.up).flatten(2).flatten(0, 1)  # block-diagonal, [3D, P r]
        return F.linear(F.linear(u, self.down.flatten(0, 1)), up)


class LoRASet(nn.Module):
    """A LoRA in each of the given blocks. If `weighted`, the block weights U [blocks, 3] are their scales."""

    def __init__(self, blocks: Sequence[int], width: int, rank: int, targets: Sequence[int], weighted: bool) -> None:
        super().__init__()
        self.blocks = blocks
        self.loras = nn.ModuleList(LoRA(width, rank, targets) for _ in blocks)
        self.block_weights = nn.Parameter(0.5 + torch.rand(len(blocks), 3)) if weighted else None

    def hooks(self) -> Hooks:
        scales = [None] * len(self.blocks) if self.block_weights is None else self.block_weights.unbind()
        parts = zip(self.blocks, self.loras, scales, strict=True)
        return {block: Hook(qkv=partial(lora, scales=own)) for block, lora, own in parts}

    def ups(self) -> list[nn.Parameter]:
        return [lora.up for lora in self.modules() if isinstance(lora, LoRA)]
