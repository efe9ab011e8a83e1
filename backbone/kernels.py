"""Products through oneDNN where PyTorch would send them to MKL, which runs at half the speed on AMD's CPUs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √d) v. The fused kernel, except that on a CPU its bfloat16 backward pass is three times slower."""
    if k.is_cpu and k.dtype == torch.bfloat16 and k.requires_grad:
        return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


def use_onednn(model: nn.Module) -> None:
    """Change how the model's linear layers multiply. Their weights, names and hooks stay."""
    if torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = OneDNNLinear


class OneDNNLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        frozen = not any(parameter.requires_grad for parameter in self.parameters())
        if frozen and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            return _FrozenProduct.apply(x, self.weight, self.bias)
        return super().forward(x)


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
