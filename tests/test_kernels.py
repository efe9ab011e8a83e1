from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hcsoinn.backbone.kernels import attend, use_onednn


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("shape", [(1, 24), (5, 24), (3, 7, 24)])
def test_outputs_and_gradients_are_those_of_stock_linear_layers(shape, trains):
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 9, bias=False)).requires_grad_(trains)
    ours, x, found = deepcopy(stock), torch.randn(shape, requires_grad=True), []
    use_onednn(ours)
    for model in (stock, ours):
        out = model(x[..., ::2])
        found.append([out, *torch.autograd.grad(out.sum(), [x, *(p for p in model.parameters() if trains)])])
    assert_close(*found)
    assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)


def test_attention_in_bfloat16_trains_as_the_fused_kernel_does_in_float32():
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, rows, 16, requires_grad=True) for rows in (5, 9, 9)]
    outputs = [attend(*(x.bfloat16() for x in inputs)).float(), nn.functional.scaled_dot_product_attention(*inputs)]
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs), atol=0.06, rtol=0.03)


def assert_multiplies_as_autocast_does(layer):
    x, found = torch.randn(3, 7, 12, requires_grad=True), []
    for product in (layer, lambda x: nn.functional.linear(x, layer.weight, layer.bias)):
        with torch.autocast("cpu", torch.bfloat16):
            out = product(x)
        found.append([out, *torch.autograd.grad(out.square().sum(), x)])
    assert_close(*found, atol=0.03, rtol=0.02)


@pytest.fixture
def layer():
    if not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("no bfloat16 in this CPU")
    torch.manual_seed(0)
    layer = nn.Linear(12, 20).requires_grad_(False)
    use_onednn(layer)
    return layer


def test_a_copy_of_the_backbone_multiplies_by_its_weights_as_they_are_now(layer):
    assert_multiplies_as_autocast_does(layer)
    twin = deepcopy(layer)
    for _ in range(2):
        twin.weight.data.normal_(std=0.2)
        assert_multiplies_as_autocast_does(twin)
    assert_multiplies_as_autocast_does(layer)


def test_a_layer_trains_after_its_first_use_in_inference_mode(layer):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        made_there = deepcopy(layer)
        assert_close(made_there(torch.ones(1, 12)), layer(torch.ones(1, 12)))
    assert_multiplies_as_autocast_does(layer)


def test_a_callers_float16_stays_float16(layer):
    with torch.autocast("cpu", torch.float16):
        assert layer(torch.ones(1, 12)).dtype == torch.float16
