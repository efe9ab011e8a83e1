"""The one ViT: timm's weights and layers, run with three hook points in each block.

Hooks are arguments and not state, so one copy of the weights serves the plain pass and every method's branches,
in any number of threads.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from hcsoinn.backbone.kernels import After, Kernels
from hcsoinn.convs.extractor import Extractor
from hcsoinn.utils.errors import UserError

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer


@dataclass(frozen=True)
class Hook:
    """What a method adds to one block. B is the batch, N the tokens, D the width."""

    prefix: tuple[Tensor, Tensor] | None = None  # rows [B, L, D] put before the keys, and before the values
    qkv: Callable[[Tensor], Tensor] | None = None  # norm1(x) [B, N, D] → a delta on the projection [B, N, 3D]
    branch: Callable[[Tensor], Tensor] | None = None  # the stream before norm2 [B, N, D] → a term beside the MLP's
    mixes_tokens: bool = False  # the branch needs every token even where only the class token is read


Hooks = Mapping[int, Hook]  # by block
NO_HOOK = Hook()


class ViT(Extractor):
    """`forward` is `tokens`, `blocks` and `feature` in turn. Methods that share a trunk call the three themselves."""

    model: VisionTransformer

    def __init__(self, model: nn.Module, width: int, bfloat16: bool = False, cpu_kernels: bool = True) -> None:
        super().__init__(model, width, bfloat16)
        self.kernels = Kernels(cpu_kernels, bfloat16_weights={})

    @staticmethod
    def can_run(model: nn.Module) -> bool:
        """Whether this is a ViT of plain blocks that is read at its class token."""
        from timm.layers import GluMlp, Mlp
        from timm.models.vision_transformer import Block, VisionTransformer

        if type(model) is not VisionTransformer or model.global_pool != "token":
            return False
        plain = {"qkv.weight", "qkv.bias", "proj.weight", "proj.bias"}
        return all(
            type(block) is Block
            and block.attn.state_dict().keys() <= plain
            and (type(block.mlp) is Mlp or (type(block.mlp) is GluMlp and not block.mlp.gate_last))
            for block in model.blocks
        )

    @property
    def depth(self) -> int:
        return len(self.model.blocks)

    def check_blocks(self, key: str, blocks: Iterable[int]) -> None:
        """Refuse a config key that names a block past the last."""
        if max(blocks, default=0) >= self.depth:
            raise UserError(f"{key}: the backbone's last block is {self.depth - 1}")

    def followed_by(self, after: After) -> Self:
        """A ViT on the same layers, in which a function follows each of the given ones. This one is unchanged."""
        vit = copy(self)
        vit.kernels = replace(self.kernels, after=after)
        return vit

    def forward(self, images: Tensor, hooks: Hooks | None = None) -> Tensor:
        return self.feature(self.blocks(self.tokens(images), hooks, class_only=True))

    def tokens(self, images: Tensor) -> Tensor:
        """[B, 3, size, size] → [B, N, D], the class token first."""
        with self.autocast(images):
            patches = self.kernels.run(self.model.patch_embed, images)
            return self.kernels.run(self.model.norm_pre, self.model._pos_embed(patches))

    def blocks(
        self, x: Tensor, hooks: Hooks | None = None, start: int = 0, stop: int | None = None, class_only: bool = False
    ) -> Tensor:
        """Run blocks start … stop − 1. With `class_only` the last gives [B, 1, D], at a quarter of the cost."""
        indices = range(self.depth)[start:stop]
        with self.autocast(x):
            for index in indices:
                hook = hooks.get(index, NO_HOOK) if hooks else NO_HOOK
                keep = 1 if class_only and index == indices[-1] else None
                x = run_block(self.model.blocks[index], x, hook, keep, self.kernels)
        return x

    def feature(self, x: Tensor) -> Tensor:
        """[B, N, D] → [B, D]: the class token after the final norm."""
        return self.kernels.run(self.model.fc_norm, self.kernels.run(self.model.norm, x[:, 0].float()))


def run_block(block: Any, x: Tensor, hook: Hook, keep: int | None, kernels: Kernels) -> Tensor:
    """timm's pre-norm block, for the first `keep` tokens."""
    queries = None if hook.mixes_tokens else keep
    h = x[:, :queries] + block.ls1(_attention(block.attn, kernels.run(block.norm1, x), hook, queries, kernels))
    out = h[:, :keep] + block.ls2(_mlp(block.mlp, kernels.run(block.norm2, h[:, :keep]), kernels))
    return out if hook.branch is None else out + hook.branch(h)[:, :keep]


def _attention(attn: Any, x: Tensor, hook: Hook, queries: int | None, kernels: Kernels) -> Tensor:
    qkv = kernels.run(attn.qkv, x)
    if hook.qkv is not None:
        qkv = qkv + hook.qkv(x)
    q, k, v = qkv.chunk(3, dim=-1)  # [B, N, D] each
    if hook.prefix is not None:
        k, v = (torch.cat([rows.to(own.dtype), own], dim=1) for rows, own in zip(hook.prefix, (k, v), strict=True))
    q, k, v = (t.unflatten(2, (attn.num_heads, -1)).transpose(1, 2) for t in (q[:, :queries], k, v))  # [B, H, N, d]
    return kernels.run(attn.proj, kernels.attend(q, k, v).transpose(1, 2).flatten(2))


def _mlp(mlp: Any, x: Tensor, kernels: Kernels) -> Tensor:
    x = kernels.run(mlp.fc1, x)
    if mlp.fc1.out_features == mlp.fc2.in_features:
        x = mlp.act(x)
    else:  # SwiGLU, as in the largest DINOv2: one half of the units gates the other
        gate, value = x.chunk(2, dim=-1)
        x = mlp.act(gate) * value
    return kernels.run(mlp.fc2, kernels.run(mlp.norm, x))
