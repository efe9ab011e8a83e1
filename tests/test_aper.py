"""APER: what each variant tunes in the first task, and the pair of features that serves all tasks."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from hcsoinn import HCSOINN
from hcsoinn.backbone.adapter import Adapter
from hcsoinn.convs.linears import CosineLinear
from hcsoinn.models.engine.registry import make_settings
from tests.helpers import Stream
from tests.inspection import CLOSE, adapter_features, blocks_run, scramble, training_features, watch_task

VARIANTS = ["aper_adapter", "aper_ssf", "aper_vpt", "aper_finetune"]


@pytest.fixture(scope="module", params=VARIANTS)
def run(request, tiny):
    stream = Stream(tiny, request.param, use_hc_soinn=True)
    return SimpleNamespace(stream=stream, tasks=[watch_task(stream), watch_task(stream)])


def test_the_first_task_trains_the_whole_tuner_and_a_later_one_nothing(run):
    first, second = run.tasks
    tuner = {name for name in first.start if name.startswith("tuner.")}
    assert tuner <= first.moved
    assert (list(first.changed), first.passes) == ([1], [[18, 18]])
    assert not tuner & second.moved
    assert (list(second.changed), second.passes) == ([], [])


def test_a_feature_is_stock_timms_beside_the_tuned_one(run):
    frozen, tuned = run.stream.embed().unbind(1)
    assert_close(frozen, run.stream.stock_features(), **CLOSE)
    assert not torch.allclose(tuned, frozen, **CLOSE)
    with torch.no_grad():
        for half, expected in enumerate((frozen, tuned)):
            assert_close(run.stream.learner.embed(run.stream.batch(), [half])[:, 0], expected)


def test_every_head_takes_the_pair_as_one_raw_vector(run):
    features, labels = training_features(run.stream)
    features, queries = features.flatten(1), run.stream.embed()
    means = torch.stack([features[labels == label].mean(0) for label in range(5)])
    scores = run.stream.scores(queries)
    assert_close(scores["FC"], F.cosine_similarity(queries.flatten(1)[:, None], means, dim=2))
    assert_close(scores["HC-SOINN"], HCSOINN().fit(features, labels).class_scores(queries.flatten(1)), **CLOSE)


def test_old_test_images_are_never_embedded_again(tiny):
    stream = Stream(tiny, "aper_adapter").learn()
    ids = stream.data.test.ids_of(stream.tasks[0])
    assert blocks_run(stream, lambda: stream.test(ids, range(2))) == [1] + [2] * 11  # the halves share block 0
    stream.learn()
    assert blocks_run(stream, lambda: stream.test(ids, range(2))) == [0] * 12


@pytest.mark.parametrize("name", ["aper_adapter", "aper_finetune"])
def test_an_untrained_tuner_gives_stock_timms_features(tiny, name):
    stream = Stream(tiny, name, tuned_epoch=0).learn()
    assert_close(stream.embed()[:, 1], stream.stock_features(), **CLOSE)


def test_an_adapter_starts_with_only_its_down_weights_and_drops_a_tenth_in_training():
    torch.manual_seed(0)
    adapter = Adapter(768, 64).requires_grad_(False)
    assert 12 * sum(parameter.numel() for parameter in adapter.parameters()) == 1_189_632
    assert [name for name, values in adapter.named_parameters() if values.any()] == ["down.weight"]
    assert adapter.down.weight.abs().max() == pytest.approx(768**-0.5, rel=0.01)
    adapter.down.bias.fill_(1)
    adapter.up.weight[:64] = torch.eye(64)
    assert (adapter(torch.zeros(500, 768))[:, :64] == 0).float().mean() == pytest.approx(0.1, abs=0.01)


def assert_same_function(stream, plain):
    """The tuned feature and its gradients are those of `plain`, which runs every block on every token."""
    tuner, images = scramble(stream.learner.tuner), stream.batch(range(2)).images
    ours, expected = tuner(stream.learner.backbone, images), plain(images)
    assert_close(ours, expected, **CLOSE)
    gradients = (torch.autograd.grad(each[:, 0].sum(), list(tuner.parameters())) for each in (ours, expected))
    assert_close(*gradients, **CLOSE)


def test_adapters_run_beside_the_mlp(tiny):
    stream = Stream(tiny, "aper_adapter")
    learner = stream.learner
    assert_same_function(stream, lambda images: adapter_features(learner.backbone.model, images, learner.tuner))


@pytest.mark.parametrize("kind", ["deep", "shallow"])
def test_prompts_start_at_zero_and_follow_the_images_tokens(tiny, kind):
    stream = Stream(tiny, "aper_vpt", vpt_type=kind.title(), prompt_token_num=3)
    model, prompts = stream.learner.backbone.model, stream.learner.tuner.prompts
    assert torch.equal(prompts, torch.zeros(12 if kind == "deep" else 1, 3, 192))

    def plain(images):
        x = model._pos_embed(model.patch_embed(images))
        if kind == "shallow":
            return model.norm(model.blocks(torch.cat([x, prompts.expand(2, -1, -1)], dim=1)))[:, 0]
        for block, prompt in zip(model.blocks, prompts, strict=True):
            x = block(torch.cat([x, prompt.expand(2, -1, -1)], dim=1))[:, :-3]
        return model.norm(x)[:, 0]

    assert_same_function(stream, plain)


def test_ssf_scales_and_shifts_after_each_layer_and_starts_near_the_identity(tiny):
    stream = Stream(tiny, "aper_ssf")
    sites, model = stream.learner.tuner.sites, deepcopy(stream.learner.backbone.model)
    for name, mean in (("scale", 1), ("shift", 0)):
        values = torch.cat([getattr(site, name).detach() for site in sites])
        assert 2 * 4 * len(values) == 205_824  # for ViT-B, which is four times as wide
        assert (values.mean().item(), values.std().item()) == pytest.approx((mean, 0.02), abs=1e-3)

    inner = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
    layers = ["patch_embed", *(f"blocks.{block}.{name}" for block in range(12) for name in inner), "norm"]
    for name, site in zip(layers, sites, strict=True):
        model.set_submodule(name, nn.Sequential(model.get_submodule(name), site))
    assert_same_function(stream, model)
    assert_close(sites[0](torch.full((192,), 3.0)), 3 * sites[0].scale + sites[0].shift)


def test_the_training_head_is_a_cosine_whose_scale_starts_at_one_and_learns():
    torch.manual_seed(0)
    head, features = CosineLinear(768, 10), torch.randn(4, 768)
    assert head.weight.abs().max().item() == pytest.approx(768**-0.5, rel=0.01)
    cosines = F.cosine_similarity(features[:, None], head.weight, dim=2)
    assert_close(head(features), cosines)
    assert_close(torch.autograd.grad(head(features).sum(), head.sigma)[0][0], cosines.sum())


def test_adam_means_adamw():
    assert make_settings({"model_name": "aper_ssf", "optimizer": "adam"})[0].optimizer == "adamw"
