"""The one ViT against stock timm, and its checkpoints."""

import copy

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from hcsoinn.backbone.checkpoints import load_checkpoint
from hcsoinn.backbone.names import TINY
from hcsoinn.backbone.vit import Hook, ViT
from tests.helpers import stock_timm, write_config

WIDTH = 192


@pytest.fixture(scope="module")
def vit(weights):
    return ViT(load_checkpoint(TINY, str(weights), image_size=32), WIDTH)


@pytest.fixture
def stock(weights):
    return copy.deepcopy(stock_timm(TINY, str(weights), 32))


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.rand(3, 3, 32, 32)


def same(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_without_hooks_it_is_timm_whole_or_in_pieces(vit, stock, images):
    same(vit(images), stock(images))
    tokens = vit.blocks(vit.blocks(vit.tokens(images), stop=5), start=5)
    same(stock.norm(tokens), stock.forward_features(images))
    assert not any(parameter.requires_grad for parameter in vit.parameters())


@pytest.mark.parametrize("block", [0, 11])
def test_a_qkv_delta_is_a_change_of_that_weight(block, vit, stock, images):
    delta = 0.1 * torch.randn(3 * WIDTH, WIDTH)
    stock.blocks[block].attn.qkv.weight.data += delta
    same(vit(images, {block: Hook(qkv=lambda u: u @ delta.T)}), stock(images))


@pytest.mark.parametrize("block", [0, 11])
def test_a_branch_reads_the_stream_before_the_second_norm(block, vit, stock, images):
    def branch(h):
        return h.sin() + h.mean(dim=1, keepdim=True)

    stream = []
    stock.blocks[block].norm2.register_forward_pre_hook(lambda _, inputs: stream.extend(inputs))
    stock.blocks[block].register_forward_hook(lambda _, inputs, output: output + branch(stream[0]))
    same(vit(images, {block: Hook(branch=branch, mixes_tokens=True)}), stock(images))


@pytest.mark.parametrize("block", [0, 11])
def test_a_prefix_adds_keys_and_values_but_no_queries(block, vit, stock, images):
    keys, values = torch.randn(2, 3, 4, WIDTH)

    def plain_attention(attn, inputs, _):
        q, k, v = attn.qkv(inputs[0]).split(WIDTH, dim=2)
        k, v = torch.cat([keys, k], dim=1), torch.cat([values, v], dim=1)
        heads = [slice(start, start + 64) for start in range(0, WIDTH, 64)]
        return attn.proj(torch.cat([(q[..., h] @ k[..., h].mT / 8).softmax(2) @ v[..., h] for h in heads], dim=2))

    stock.blocks[block].attn.register_forward_hook(plain_attention)
    same(vit(images, {block: Hook(prefix=(keys, values))}), stock(images))


def test_only_a_plain_vit_takes_hooks():
    with torch.device("meta"):
        assert ViT.can_run(timm.create_model("vit_small_patch14_reg4_dinov2"))
        assert not ViT.can_run(timm.create_model("resnet18"))
        assert not ViT.can_run(timm.create_model("vit_tiny_patch16_224", global_pool="avg"))
        assert not ViT.can_run(timm.create_model("vit_tiny_patch16_224", qk_norm=True))


def test_a_pytorch_file_loads_like_safetensors(vit, weights, images, tmp_path):
    torch.save(load_file(weights), tmp_path / "tiny.pth")
    assert torch.equal(ViT(load_checkpoint(TINY, str(tmp_path / "tiny.pth"), 32), WIDTH)(images), vit(images))


def test_weights_that_cannot_be_had_are_refused(tiny, refusal, tmp_path, monkeypatch):
    def run(*assignments):
        config = write_config(tmp_path / "c.json", tiny | {"model_name": "simplecil"})
        return refusal("--config", config, *(f"--set={assignment}" for assignment in assignments))

    (tmp_path / "cut.safetensors").write_bytes(b"cut short")
    torch.save({"other.weight": torch.ones(1)}, tmp_path / "other.pth")
    assert "gone.pth is not a file" in run("backbone_weights=gone.pth")
    assert "cut.safetensors does not load" in run("backbone_weights=cut.safetensors")
    assert "other.pth is not a vit_tiny" in run("backbone_weights=other.pth")

    def offline(*args, **kwargs):
        raise ConnectionError("no network\nand more")

    monkeypatch.setattr(timm, "create_model", offline)
    assert f"https://huggingface.co/timm/{TINY}" in run("backbone_weights=null")
    assert not (tmp_path / "logs").exists()
