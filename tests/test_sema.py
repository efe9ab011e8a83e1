"""SEMA: the mixture, the descriptors, and when a block grows."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from hcsoinn.backbone.sema import Descriptor, Expert, Mixture
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream, needs_cuda
from tests.inspection import assert_restores, watch_task

HEAD = {"fc.weight", "fc.bias"}
ALWAYS, NEVER = {"exp_threshold": 0}, {"exp_threshold": 1e9}


def counts(stream):
    return [len(mixture.experts) for mixture in stream.learner.mixtures.values()]


@pytest.fixture(scope="module")
def growing(tiny):
    stream = Stream(tiny, "sema", **ALWAYS)
    return SimpleNamespace(stream=stream, tasks=[watch_task(stream), watch_task(stream)])


def test_a_new_network_has_stock_timms_features(tiny):
    stream = Stream(tiny, "sema")
    stream.learner.mixtures[10].grow()
    assert_close(stream.embed()[:, 0], stream.stock_features(), atol=1e-4, rtol=1e-4)


def test_an_expert_starts_with_random_weights_but_for_the_adapters_output():
    torch.manual_seed(0)
    state = Expert(width=400, rank=16, code=100).state_dict()
    bounds = {"adapter.down": 0.05, "router": 0.05, "descriptor.encoder": 0.05, "descriptor.decoder": 0.1}
    for layer, bound in bounds.items():
        assert 0.95 * bound < state.pop(f"{layer}.weight").abs().max() <= bound
    assert 0 < state.pop("router.bias").abs() <= 0.05
    assert not any(tensor.any() for tensor in state.values())


def test_the_first_task_trains_every_adapter_and_descriptor(growing):
    seen = growing.tasks[0]
    assert not seen.start["fc.bias"].any()
    assert {name.split(".")[1] for name in seen.start if "up.weight" in name} == set(map(str, range(12)))
    assert {name.split(".")[1] for name in seen.start if "descriptor" in name} == {"9", "10", "11"}
    assert seen.moved == seen.start.keys()
    assert list(seen.changed) == [0]
    assert seen.passes == [[18, 18], [18, 18]]  # two phases, each capped at two epochs; no scan


def test_with_growth_only_the_new_experts_and_the_head_train(growing):
    seen = growing.tasks[1]
    assert counts(growing.stream) == [2, 2, 2]
    assert seen.moved == HEAD
    assert all(seen.end[name].any() for name in seen.end.keys() - seen.start.keys())
    assert list(seen.changed) == [0]
    assert seen.passes == [[12], [12, 12], [12, 12]] * 3  # a scan and two phases for each block, and no fourth scan


def test_without_growth_the_head_alone_trains_and_features_stay(tiny):
    stream = Stream(tiny, "sema", **NEVER).learn()
    before, seen = stream.embed(), watch_task(stream)
    assert seen.moved == HEAD
    assert seen.end.keys() == seen.start.keys()
    assert list(seen.changed) == []
    assert seen.passes == [[12], [12, 12]]
    assert torch.equal(stream.embed(), before)


def test_only_the_surprised_block_grows_and_the_task_is_scanned_again(tiny):
    stream = Stream(tiny, "sema", detect_batch_size=5).learn()
    for block, mixture in stream.learner.mixtures.items():
        mixture.experts[0].descriptor.deviation.fill_(1e-9 if block == 10 else 1e9)
    seen = watch_task(stream)
    assert counts(stream) == [1, 2, 1]
    assert seen.passes == [[5, 5, 2], [12, 12], [12, 12], [5, 5, 2]]


def test_the_shallowest_surprised_block_fires(growing):
    learner, batch = growing.stream.learner, growing.stream.batch()
    assert [learner.first_surprised(batch, blocks) for blocks in ([9, 10, 11], [10, 11])] == [9, 10]


def plain_branch(branch, h):
    """For one image, h [N, D]."""
    if not isinstance(branch, Mixture):
        return branch.up(branch.down(h).relu())
    weights = torch.cat([expert.router(h.mean(0)) for expert in branch.experts]).softmax(0)
    return sum(w * plain_branch(expert.adapter, h) for w, expert in zip(weights, branch.experts, strict=True))


@torch.no_grad()
def test_features_and_descriptor_inputs_match_a_plain_loop(tiny):
    stream = Stream(tiny, "sema")
    learner, batch = stream.learner.train(), stream.batch([0, 7])  # in training mode, where a dropout would show
    for block in (9, 11, 11):
        learner.mixtures[block].grow()
    for parameter in learner.branches.parameters():
        parameter.normal_(std=0.1)
    features, means = learner.embed(batch, [0])[:, 0], learner.token_means(batch, [9, 11])

    model = learner.backbone.model
    for image, x in enumerate(model._pos_embed(model.patch_embed(batch.images))):
        for index, block in enumerate(model.blocks):
            h = x + block.attn(block.norm1(x)[None])[0]
            x = h + block.mlp(block.norm2(h)) + plain_branch(learner.branches[index], h)
            if index in (9, 11):
                assert_close(means[index][image], h.mean(0), atol=1e-4, rtol=1e-4)
        assert_close(features[image], model.norm(x)[0], atol=1e-4, rtol=1e-4)


def blind(descriptor, errors):
    """It reconstructs everything as 0, so its error is the mean square of its input."""
    descriptor.decoder.weight.data.zero_()
    descriptor.record(torch.tensor(errors))
    return descriptor


def test_novelty_is_the_least_mean_absolute_z_score():
    mixture = Mixture(partial(Expert, 2, 1, 1))
    mixture.grow()
    first = blind(mixture.experts[0].descriptor, [1.0, 3.0, 5.0])  # μ = 3, σ = 2
    blind(mixture.experts[1].descriptor, [9.0, 10.0, 11.0])  # μ = 10, σ = 1
    m = torch.tensor([[1.0, 1.0], [2.0, 4.0]])  # errors 1 and 10
    assert first.z_scores(m).tolist() == [1.0, 3.5]
    assert mixture.novelty(m) == 2.25  # the second has (9 + 0) / 2
    assert mixture.novelty(m[1:]) == 0


@pytest.mark.parametrize("errors", [[1.0, 2.0], [2.0, 2.0, 2.0]])
def test_a_record_that_is_too_short_or_flat_finds_nothing_strange(errors):
    assert blind(Descriptor(2, 1), errors).z_scores(torch.tensor([[5.0, 5.0]])).tolist() == [0.0]


def test_the_record_is_of_the_last_training_errors(tiny):
    stream, errors = Stream(tiny, "sema", buffer_size=20), []
    descriptor = stream.learner.mixtures[10].experts[0].descriptor
    descriptor.register_forward_hook(lambda module, inputs, output: errors.extend(output.tolist()))
    stream.learn()
    assert len(errors) == 36
    assert_close(descriptor.mean, torch.tensor(errors[16:]).mean())
    assert_close(descriptor.deviation, torch.tensor(errors[16:]).std())


@pytest.mark.parametrize("changes", [ALWAYS, NEVER])
def test_a_restored_learner_goes_on_identically(tiny, changes):
    assert_restores(tiny, "sema", **changes)


def test_a_restored_learner_is_as_surprised_as_the_original(growing, tiny):
    original, copy = growing.stream, Stream(tiny, "sema")
    copy.source.restore(original.learner.tasks, original.source.state())
    assert counts(copy) == [2, 2, 2]
    for block, m in original.learner.token_means(original.batch(), [9, 10, 11]).items():
        assert copy.learner.mixtures[block].novelty(m) == original.learner.mixtures[block].novelty(m) > 0


@needs_cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_blocks_grow_and_are_restored_on_a_gpu(tiny, precision):
    stream, copy = (Stream(tiny, "sema", device="cuda", precision=precision, **ALWAYS) for _ in range(2))
    for classes in stream.learn(2).learner.tasks:
        copy.source.grow(classes)
    copy.learner.load_state_dict({name: tensor.cpu() for name, tensor in stream.learner.state_dict().items()})
    assert counts(copy) == [2, 2, 2]
    assert_close(copy.embed(), stream.embed())


@pytest.mark.parametrize("changes", [{"adapt_end_layer": 12}, {"adapt_end_layer": 8}])
def test_impossible_blocks_are_refused(tiny, changes):
    with pytest.raises(UserError, match="adapt_end_layer"):
        Stream(tiny, "sema", **changes)
