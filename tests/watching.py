"""Looking inside a task: what trains, on which batches, and whether a restored learner is the same one."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.testing import assert_close

from hcsoinn.models.task import Task
from tests.helpers import Stream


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
    for classes in original.learner.tasks:
        copy.pipeline.grow(classes)
    copy.learner.load_state_dict(original.learner.state_dict())
    assert torch.equal(copy.learner.scores(copy.embed()), original.learner.scores(original.embed()))
    assert_close(copy.learn().learned(), original.learn().learned(), atol=0, rtol=0)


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
