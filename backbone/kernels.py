"""The fastest way that a CPU has to run a frozen block. A GPU takes PyTorch's own."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_KEYS = 600  # with more, the table of weights takes too much memory to be worth its speed
# The backbone's layers, which never change, and their weights once cast. A copy of a layer may change, and is not here.
_BFLOAT16: WeakKeyDictionary[nn.Linear, Tensor | None] = WeakKeyDictionary()


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √d) v. The fused kernel, except in bfloat16 on a CPU, where it takes twice as long or more."""
    if k.is_cpu and k.dtype == torch.bfloat16 and (k.requires_grad or k.shape[-2] <= MOST_KEYS):
        return ((q * q.shape[-1] ** -0.5) @ k.contiguous().mT).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


def use_onednn(model: nn.Module) -> None:
    """Change how the linear layers multiply, in a model whose weights are final. Their names and hooks stay."""
    if torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = OneDNNLinear
                _BFLOAT16[layer] = None


class OneDNNLinear(nn.Linear):
    """While it is frozen it goes to oneDNN, as MKL runs at half the speed on AMD's CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not any(parameter.requires_grad for parameter in self.parameters()):
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
            if dtype == torch.bfloat16:
                return _FrozenProduct.apply(x.bfloat16(), self._bfloat16_weight(), self.bias)
            if dtype == torch.float32:
                return _FrozenProduct.apply(x, self.weight, self.bias)
        return super().forward(x)

    def _bfloat16_weight(self) -> Tensor:
        if (weight := _BFLOAT16.get(self)) is None:
            with torch.inference_mode(False):  # a later pass may need it for a gradient
                weight = self.weight.bfloat16()
            if self in _BFLOAT16:
                _BFLOAT16[self] = weight
        return weight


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
