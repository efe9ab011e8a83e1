"""The one ViT against stock timm, and its checkpoints."""

import copy
import socket

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from hcsoinn.backbone.checkpoints import load_checkpoint
from hcsoinn.backbone.names import TINY, nearest_size
from hcsoinn.backbone.vit import Hook, ViT
from hcsoinn.convs.extractor import Extractor
from hcsoinn.utils.errors import UserError
from tests.helpers import SMALL, stock_timm, write_config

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

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(timm, "create_model", offline)
    assert f"https://huggingface.co/timm/{TINY}" in run("backbone_weights=null")
    assert not (tmp_path / "logs").exists()


def weights_of(name, folder, **changes):
    """A file of a model's weights, with its classifier."""
    save_file(timm.create_model(name, **changes).state_dict(), folder / "weights.safetensors")
    return str(folder / "weights.safetensors")


def test_the_weights_of_a_deeper_network_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"is not a resnet18.a1_in1k: that has no place for layer1\.2\."):
        load_checkpoint("resnet18.a1_in1k", weights_of("resnet34", tmp_path))
    with pytest.raises(UserError, match=r"no place for blocks\.6\."):
        load_checkpoint(SMALL, weights_of(SMALL, tmp_path, depth=7))


@pytest.mark.parametrize("name", [SMALL, "test_resnet.r160_in1k", "test_convnext.r160_in1k", "levit_128s.fb_dist_in1k"])
def test_a_classifier_of_any_size_may_be_left_over(name, tmp_path):
    weights = weights_of(name, tmp_path, num_classes=7)
    state, saved = load_checkpoint(name, weights).state_dict(), load_file(weights)
    assert state.keys() < saved.keys()
    assert all(torch.equal(tensor, saved[key]) for key, tensor in state.items())


def test_a_size_must_fit_the_patch_where_there_is_one(weights, tmp_path):
    with pytest.raises(UserError, match=r"^image_size: 100 is not a multiple of .* patch, 16; use 96 or 112$"):
        load_checkpoint(TINY, str(weights), 100)
    assert load_checkpoint(TINY, str(weights), 100, crop=True)(torch.rand(1, 3, 100, 100)).shape == (1, WIDTH)
    resnet = load_checkpoint("test_resnet.r160_in1k", weights_of("test_resnet", tmp_path), 101)
    assert resnet(torch.rand(1, 3, 101, 101)).shape == (1, resnet.num_features)


def test_the_patch_is_not_always_16(monkeypatch):
    name, create = "vit_small_patch14_dinov2.lvd142m", timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **_: create(name, num_classes=0, depth=1))
    with pytest.raises(UserError, match=r"patch, 14; use 42$"):
        load_checkpoint(name, image_size=32)
    assert load_checkpoint(name, image_size=nearest_size(name, 96)).patch_embed.img_size == (98, 98)
    assert nearest_size(TINY, 96) == nearest_size("resnet18.a1_in1k", 96) == 96


def test_weights_in_the_cache_open_with_no_request(weights, tmp_path, monkeypatch):
    repository, commit, requests = tmp_path / f"models--timm--{TINY}", "0" * 40, []
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (cached := repository / "snapshots" / commit / "model.safetensors").write_bytes(weights.read_bytes())

    def refuse(*args, **kwargs):
        requests.append(args)
        raise RuntimeError("a request")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    assert torch.equal(load_checkpoint(TINY).cls_token, load_file(weights)["cls_token"])
    assert not requests
    cached.write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"model\.safetensors does not load .*; delete it"):
        load_checkpoint(TINY)


def test_only_a_copy_that_is_unfrozen_enters_training_mode():
    frozen = Extractor(timm.create_model("test_resnet", num_classes=0).requires_grad_(False).eval(), 96)
    images, tuned = torch.rand(4, 3, 32, 32), copy.deepcopy(frozen).requires_grad_(True)
    before = frozen(images)
    torch.nn.ModuleList([frozen, tuned]).train()
    assert torch.equal(frozen(images), before)
    assert not torch.allclose(tuned(images), before)
