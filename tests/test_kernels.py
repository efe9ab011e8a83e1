"""The CPU's kernels against PyTorch's own, and what must stay possible with them."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier

import pytest
import timm
import torch
from timm.layers import SwiGLUPacked
from torch import nn
from torch.testing import assert_close

from hcsoinn.backbone import kernels as module
from hcsoinn.backbone.adapter_set import AdapterSet
from hcsoinn.backbone.kernels import HAS_ONEDNN, Kernels
from hcsoinn.backbone.ssf import SSF
from hcsoinn.backbone.vit import Hook, ViT
from hcsoinn.backbone.vpt import VPT
from tests.helpers import SMALL


def small_vit(cpu_kernels=True, **changes):
    torch.manual_seed(0)
    model = timm.create_model(SMALL, num_classes=0, img_size=32, depth=2, init_values=1.0, **changes)
    return ViT(model.requires_grad_(False).eval(), 64, cpu_kernels=cpu_kernels)


@pytest.fixture
def kernels():
    return Kernels(for_cpu=True, bfloat16_weights={})


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("shape", [(1, 24), (5, 24), (3, 7, 24)])
def test_outputs_and_gradients_are_those_of_a_stock_linear_layer(kernels, shape, trains, bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(12, 20, bias).requires_grad_(trains), torch.randn(shape, requires_grad=True)
    inputs = [x, *layer.parameters()] if trains else [x]
    outputs = layer(x[..., ::2]), kernels.run(layer, x[..., ::2])
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs))


def test_attention_in_bfloat16_trains_as_the_fused_kernel_does_in_float32(kernels):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, rows, 16, requires_grad=True) for rows in (5, 9, 9)]
    ours = kernels.attend(*(x.bfloat16() for x in inputs)).float()
    outputs = [ours, nn.functional.scaled_dot_product_attention(*inputs)]
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs), atol=0.06, rtol=0.03)


def assert_multiplies_as_autocast_does(kernels, layer):
    x = torch.randn(3, 7, 12, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = kernels.run(layer, x), layer(x)
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), x)] for out in outputs), atol=0.03, rtol=0.02)


@pytest.fixture
def layer():
    if not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("no bfloat16 in this CPU")
    torch.manual_seed(0)
    return nn.Linear(12, 20).requires_grad_(False)


def test_a_copy_of_the_backbone_multiplies_by_its_weights_as_they_are_now(kernels, layer):
    assert_multiplies_as_autocast_does(kernels, layer)
    own_kernels, own_layer = deepcopy((kernels, layer))
    for _ in range(2):
        own_layer.weight.data.normal_(std=0.2)
        assert_multiplies_as_autocast_does(own_kernels, own_layer)
    assert_multiplies_as_autocast_does(kernels, layer)


def test_a_layer_trains_after_its_first_use_in_inference_mode(kernels, layer):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        made_there = deepcopy(layer)
        assert_close(kernels.run(made_there, torch.ones(1, 12)), kernels.run(layer, torch.ones(1, 12)))
    assert_multiplies_as_autocast_does(kernels, layer)


def test_a_callers_float16_stays_float16(kernels, layer):
    with torch.autocast("cpu", torch.float16):
        assert kernels.run(layer, torch.ones(1, 12)).dtype == torch.float16


@pytest.mark.skipif(not HAS_ONEDNN, reason="this PyTorch has no oneDNN beside MKL")
@pytest.mark.parametrize(("cpu_kernels", "products"), [(True, 8), (False, 0)])
def test_the_option_chooses_the_kernel_and_changes_no_class(cpu_kernels, products, monkeypatch):
    vit, calls, product = small_vit(cpu_kernels), [], module._product
    monkeypatch.setattr(module, "_product", lambda *args: calls.append(args) or product(*args))
    deepcopy(vit)(torch.rand(2, 3, 32, 32))
    assert len(calls) == products
    assert {type(layer) for layer in vit.modules() if isinstance(layer, nn.Linear)} == {nn.Linear}


@pytest.mark.parametrize("changes", [{}, {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}])
def test_each_kind_of_mlp_is_timms_and_a_users_hook_runs(changes):
    vit, images = small_vit(**changes), torch.rand(2, 3, 32, 32)
    assert ViT.can_run(vit.model)
    vit.model.blocks[0].mlp.fc1.register_forward_hook(lambda layer, inputs, output: 3 * output)
    assert_close(vit(images), vit.model(images), atol=1e-5, rtol=1e-4)


def test_one_threads_scales_and_shifts_do_not_reach_anothers_pass():
    vit, images, meeting = small_vit(), torch.rand(2, 3, 32, 32), Barrier(2, timeout=60)
    ssf = SSF(vit)
    tuned, frozen = ssf(vit, images), vit(images)

    def pause(*_):
        meeting.wait()
        meeting.wait()

    ssf.sites[3].register_forward_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(ssf, vit, images)
        meeting.wait()
        meanwhile = vit(images)
        meeting.wait()
    assert torch.equal(meanwhile, frozen)
    assert torch.equal(paused.result(), tuned)
    assert not torch.allclose(tuned, frozen)


class EveryHook(nn.Module):
    def __init__(self, vit):
        super().__init__()
        self.vit, self.tuners = vit, nn.ModuleList([SSF(vit), AdapterSet(vit, 4), VPT(vit, 2, deep=True)])
        self.prefix, self.delta = nn.Parameter(torch.randn(2, 1, 3, 64)), nn.Linear(64, 192)

    def forward(self, images):
        keys, values = self.prefix.expand(-1, images.shape[0], -1, -1)
        hooked = self.vit(images, {0: Hook(prefix=(keys, values)), 1: Hook(qkv=self.delta)})
        return torch.stack([hooked, *(tuner(self.vit, images) for tuner in self.tuners)], dim=1)


def test_a_vit_with_hooks_is_exported_at_a_free_batch_size():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    network = EveryHook(small_vit()).requires_grad_(False).eval()
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.onnx.export(network, (torch.rand(2, 3, 32, 32),), dynamic_shapes=shapes, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    for size in (1, 5):
        images = torch.rand(size, 3, 32, 32)
        (features,) = session.run(None, {"images": images.numpy()})
        assert_close(torch.from_numpy(features), network(images), atol=1e-4, rtol=1e-4)
