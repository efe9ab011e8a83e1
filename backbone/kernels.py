"""How the ViT's layers are run. The layers themselves stay timm's, so they can be copied, exported and shared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_KEYS = 600  # with more, the table of attention weights takes too much memory to be worth its speed
HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()

After = Mapping[nn.Module, Callable[[Tensor], Tensor]]  # a layer → what is applied to its output


@dataclass(frozen=True)
class Kernels:
    """With `for_cpu`, a CPU takes the fastest way that it has. A GPU and an exporter always get PyTorch's own."""

    for_cpu: bool
    bfloat16_weights: dict[nn.Module, Tensor] | None = None  # if the weights are final, each is cast once
    after: After = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of the ViT is made in order to train it, so its weights are not final."""
        return replace(self, bfloat16_weights=None)

    def run(self, layer: nn.Module, x: Tensor) -> Tensor:
        """`layer(x)`. A frozen linear layer goes to oneDNN, as MKL runs at half the speed on AMD's CPUs."""
        out = self._linear(layer, x) if HAS_ONEDNN and self._applies(x) and _is_frozen_linear(layer) else layer(x)
        return self.after[layer](out) if layer in self.after else out

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """softmax(q kᵀ / √d) v. The fused kernel, except in bfloat16 on a CPU, where it takes twice as long or more."""
        if self._applies(k) and k.dtype == torch.bfloat16 and (k.requires_grad or k.shape[-2] <= MOST_KEYS):
            return ((q * q.shape[-1] ** -0.5) @ k.contiguous().mT).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v)

    def _applies(self, x: Tensor) -> bool:
        return self.for_cpu and x.is_cpu and not torch.compiler.is_exporting()

    def _linear(self, layer: Any, x: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        if dtype == torch.bfloat16:
            return _FrozenProduct.apply(x.bfloat16(), self._bfloat16_weight(layer), layer.bias)
        if dtype == torch.float32:
            return _FrozenProduct.apply(x, layer.weight, layer.bias)
        return layer(x)

    def _bfloat16_weight(self, layer: Any) -> Tensor:
        known = {} if self.bfloat16_weights is None else self.bfloat16_weights
        if layer not in known:
            with torch.inference_mode(False):  # a later pass may need it for a gradient
                known[layer] = layer.weight.bfloat16()
        return known[layer]


def _is_frozen_linear(layer: nn.Module) -> bool:
    """A layer that somebody has put a PyTorch hook on must be called, or the hook would not run."""
    if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
        return False
    return not any(parameter.requires_grad for parameter in layer.parameters())


class _FrozenProduct(torch.autograd.Function):
    """x Wᵀ + b, with a gradient for x alone, so x is not kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _product(grad, ctx.saved_tensors[0].T, None), None, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
