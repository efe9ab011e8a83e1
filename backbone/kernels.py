"""The fastest way that a CPU has to run a frozen block. A GPU takes PyTorch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √d) v. The fused kernel, except in bfloat16 on a CPU, where it takes twice as long or more."""
    if k.is_cpu and k.dtype == torch.bfloat16:
        return ((q * q.shape[-1] ** -0.5) @ k.contiguous().mT).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


def use_onednn(model: nn.Module) -> None:
    """Change how the model's linear layers multiply. Their weights, names and hooks stay."""
    if torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = OneDNNLinear


class OneDNNLinear(nn.Linear):
    """While frozen, it goes to oneDNN (MKL runs at half the speed on AMD's CPUs), and is cast to bfloat16 only once."""

    _cast: tuple[tuple[int, int], Tensor] | None = None  # which weights were cast, and the result

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or any(parameter.requires_grad for parameter in self.parameters()):
            self._cast = None
        elif torch.is_autocast_enabled("cpu"):
            return _FrozenProduct.apply(x.bfloat16(), self._bfloat16_weight(), self.bias)
        elif x.dtype == torch.float32:
            return _FrozenProduct.apply(x, self.weight, self.bias)
        return super().forward(x)

    def _bfloat16_weight(self) -> Tensor:
        stamp = self.weight.data_ptr(), self.weight._version
        if self._cast is None or self._cast[0] != stamp:
            self._cast = stamp, self.weight.bfloat16()
        return self._cast[1]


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
