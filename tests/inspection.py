"""Looking inside a task: what trains, on which batches, and whether a restored learner is the same one."""

from contextlib import ExitStack
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hcsoinn.models.task import Batch, Task
from tests.helpers import Stream

CLOSE = {"atol": 1e-4, "rtol": 1e-4}  # two float32 routes through the ViT


def watch_task(stream):
    """Learn the next task. Gives the state as training began and ended, what moved, and what `fit` returned."""
    seen, fit = SimpleNamespace(), stream.learner.fit

    def watched_fit(task):
        seen.task, seen.start = task, stream.learned()
        seen.changed = fit(task)
        return seen.changed

    with (
        patch.object(stream.learner, "fit", watched_fit),
        patch.object(Task, "augmented", autospec=True, side_effect=Task.augmented) as augmented,
    ):
        stream.learn()
    seen.end = stream.learned()
    seen.moved = {name for name, tensor in seen.start.items() if not torch.equal(tensor, seen.end[name])}
    seen.passes = [[len(ids) for ids in call.args[1]] for call in augmented.call_args_list]  # the batch sizes of each
    return seen


def assert_restores(keys, model_name, **changes):
    """A learner rebuilt from its state after two tasks scores, and learns the third, as the original does."""
    original, copy = Stream(keys, model_name, **changes).learn(2), Stream(keys, model_name, **changes, use_ncm=False)
    copy.source.restore(original.learner.tasks, deepcopy(original.source.state()))
    assert torch.equal(copy.embed(), original.embed())
    assert torch.equal(copy.learner.scores(copy.embed()), original.learner.scores(original.embed()))
    assert_close(copy.learn().learned(), original.learn().learned(), atol=0, rtol=0)


def blocks_run(stream, work):
    """How often `work()` enters each of the backbone's blocks."""
    blocks, entered = stream.learner.backbone.model.blocks, []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.norm1.register_forward_pre_hook(lambda norm, _: entered.append(norm)))
        work()
    return [entered.count(block.norm1) for block in blocks]


@torch.no_grad()
def training_features(stream):
    """Of the training images of all tasks so far, computed afresh: [images, segments, D], and their labels."""
    learner = stream.learner
    images, labels = next(stream.train.loader([stream.data.train.ids_of(range(learner.tasks[-1].stop))]))
    return learner.embed(Batch(images, labels, learner.backbone), learner.segments), labels


@torch.no_grad()
def scramble(module):
    """Move every weight off its start, where a module may do nothing."""
    for parameter in module.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return module


def adapter_features(model, images, adapter_set):
    """Every token through all of timm's blocks, with an adapter beside each MLP."""
    x = model._pos_embed(model.patch_embed(images))
    for block, adapter in zip(model.blocks, adapter_set.adapters, strict=True):
        h = x + block.attn(block.norm1(x))
        x = h + block.mlp(block.norm2(h)) + 0.1 * adapter.up(F.relu(adapter.down(h)))
    return model.norm(x)[:, 0]


@torch.no_grad()
def prefixed_features(model, image, prefixes):
    """One image through timm's layers, with plain attention. `prefixes` maps a block to its key and value rows."""
    x = model._pos_embed(model.patch_embed(image[None]))[0]
    for index, block in enumerate(model.blocks):
        q, k, v = block.attn.qkv(block.norm1(x)).chunk(3, dim=1)
        if index in prefixes:
            k, v = torch.cat([prefixes[index][0], k]), torch.cat([prefixes[index][1], v])
        heads = zip(*(t.chunk(block.attn.num_heads, dim=1) for t in (q, k, v)), strict=True)
        x = x + block.attn.proj(torch.cat([(a @ b.T / b.shape[1] ** 0.5).softmax(1) @ c for a, b, c in heads], dim=1))
        x = x + block.mlp(block.norm2(x))
    return model.norm(x)[0]
