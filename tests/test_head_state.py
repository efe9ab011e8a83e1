"""Every head can be put away and taken up again, and can learn more images of a class that it knows."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hcsoinn import HCSOINN, STAR
from hcsoinn.models.heads.base import make_heads
from tests.helpers import Stream, needs_cuda

EVERY_HEAD = {"use_hc_soinn": True, "use_feature_alignment": True}


def as_loaded(state):
    """As a file might give it back: keys in another order, and every array a tensor on the CPU."""
    if isinstance(state, dict):
        return {key: as_loaded(state[key]) for key in sorted(state, reverse=True)}
    if isinstance(state, np.ndarray | torch.Tensor):
        return torch.as_tensor(state).cpu().clone()
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("method", "late"), [("simplecil", True), ("cllora", False), ("ease", False)])
def test_restored_heads_score_and_go_on_alike(tiny, method, late, device):
    stream = Stream(tiny, method, hcsoinn_late_nodes=late, device=device, **EVERY_HEAD).learn(2)
    pipeline, copies = stream.pipeline, {}
    for name, head in make_heads(stream.source, stream.settings).items():
        head.restore(as_loaded(pipeline.heads[name].state()))
        copies[f"restored {name}"] = head
    pipeline.heads |= copies
    for _ in range(2):
        scores = stream.scores(stream.embed())
        for name, head in copies.items():
            original = name.removeprefix("restored ")
            assert_close(scores[name], scores[original], msg=name)
            assert head.facts() == pipeline.heads[original].facts()
        stream.learn()


@pytest.mark.parametrize(("method", "late"), [("simplecil", False), ("simplecil", True), ("ease", False)])
def test_images_that_come_later_give_the_same_heads(tiny, method, late):
    stream = Stream(tiny, method, hcsoinn_late_nodes=late, **EVERY_HEAD)
    heads = make_heads(stream.source, stream.settings)
    early = [task.train_ids[np.arange(len(task.train_ids)) % 6 < 4] for task in stream.task_data]
    for index, ids in enumerate(early):
        stream.learn()
        for head in heads.values():
            head.add(index, ids)
    for index, task in enumerate(stream.task_data):
        for head in heads.values():
            head.add(index, np.setdiff1d(task.train_ids, early[index]))
    features = stream.embed()
    for name, scores in stream.scores(features).items():
        assert_close(heads[name].scores(stream.source.as_queries(features)), scores, atol=1e-3, rtol=1e-3, msg=name)


@pytest.mark.parametrize("samples", [np.arange(40), torch.arange(80).view(40, 2), [f"{i}.png" for i in range(40)]])
def test_star_keeps_any_anchors_and_labels(samples):
    X, y = np.random.default_rng(0).normal(size=(40, 5)), np.repeat(["b", "a"], 20)
    star = STAR(HCSOINN().fit(X, y), lam=0.5).select(X, y, samples)
    star.align(lambda anchors: X[: len(anchors)])
    saved = as_loaded({"head": star.head.state(), "star": star.state()})
    copy = STAR(HCSOINN().restore(saved["head"]), lam=0.5).restore(deepcopy(saved["star"]))
    np.testing.assert_array_equal(np.array(copy.anchors), np.array(star.anchors))
    for each in (star, copy):
        each.align(lambda anchors: X[-len(anchors) :]).head.partial_fit(X[:9] + 1, y[:9])
    np.testing.assert_array_equal(copy.head.class_scores(X), star.head.class_scores(X))
    assert copy.head.classes_.tolist() == ["a", "b"]
