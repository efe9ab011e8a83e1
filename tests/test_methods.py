"""One suite over every method. What is particular to a method is tested in its own file."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from hcsoinn.models.engine.registry import method_names
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream, needs_cuda

BASELINES = [name for name in method_names() if not name.endswith("_hcsoinn")]
SWITCHES = ("eval_fc", "use_hc_soinn", "use_feature_alignment", "use_hc_soinn_fc_fusion", "use_knn")
EVERY_HEAD = dict.fromkeys(SWITCHES, True)
MEMORY = {"memory_size": 12, "memory_per_class": 2}  # fewer than the images; the methods without one ignore it
NEED_TWELVE_BLOCKS = ("sema", "cllora")
TEST_IDS = np.arange(18)


@pytest.fixture(scope="module", params=BASELINES)
def run(request, tiny, small):
    """Tasks of 3, 2 and 1 classes, each smaller than a batch, and what could be seen after each."""
    keys = tiny | MEMORY | ({} if request.param in NEED_TWELVE_BLOCKS else small)
    stream = Stream(keys, request.param, **EVERY_HEAD)
    split, opened = stream.train.loader.split, []

    def spy(path):
        opened.append(path)
        return split.open(path)

    stream.train.loader = replace(stream.train.loader, split=replace(split, open=spy))
    run = SimpleNamespace(keys=keys, stream=stream, states=[], fresh=[], cached=[], read=[], anchors=[])
    for _ in stream.tasks:
        run.anchors.append(stream.pipeline.stored_images())
        stream.learn()
        run.states.append(stream.learned())
        run.fresh.append(stream.embed(TEST_IDS))
        run.cached.append(stream.test(TEST_IDS, stream.learner.segments))
        run.read.append(set(np.flatnonzero(np.isin(split.items, opened)).tolist()))
        opened.clear()
    return run


def test_every_head_scores_every_class_of_uneven_tasks(run):
    assert [len(classes) for classes in run.stream.tasks] == [3, 2, 1]
    scores = run.stream.scores(run.fresh[-1])
    assert {"FC", "HC-SOINN", "HC-SOINN+STAR", "Fusion", "KNN"} <= scores.keys()
    for name, values in scores.items():
        assert values.shape == (18, 6), name
        assert values.isfinite().all(), name
    assert (scores["HC-SOINN+STAR"].argmax(1).numpy() == run.stream.data.test.labels).mean() > 0.8


def test_the_backbone_never_moves(run):
    saved = load_file(run.keys["backbone_weights"])
    for name, tensor in run.stream.learner.backbone.model.state_dict().items():
        assert name == "pos_embed" or torch.equal(tensor, saved[name]), name  # that one is resampled on loading


def test_cached_features_are_the_current_ones(run):
    for cached, fresh in zip(run.cached, run.fresh, strict=True):
        assert_close(cached, fresh, atol=1e-4, rtol=1e-4)


def test_scores_do_not_depend_on_the_batch(run):
    pipeline = run.stream.pipeline
    together = pipeline.scores(run.fresh[-1])
    for ids in ([17], [11, 0, 5]):
        for name, scores in pipeline.scores(run.stream.embed(ids)).items():
            assert_close(scores, together[name][ids], atol=1e-3, rtol=1e-3)


def test_a_task_reads_its_own_images_and_the_stored_ones_alone(run):
    for classes, read, anchors in zip(run.stream.tasks, run.read, run.anchors, strict=True):
        own = set(run.stream.data.train.ids_of(classes).tolist())
        assert own <= read <= own | anchors


def test_a_seed_repeats_its_result_whichever_heads_are_on(run):
    alone = Stream(run.keys, run.stream.settings.model_name, eval_fc=True, use_ncm=False, use_knn=False).learn(3)
    assert list(alone.pipeline.heads) == ["FC", *alone.learner.other_classifiers()]
    assert_close(alone.learned(), run.states[-1], atol=0, rtol=0)


@needs_cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BASELINES)
def test_a_method_learns_on_a_gpu(name, precision, tiny):
    stream = Stream(tiny, name, device="cuda", precision=precision, **EVERY_HEAD).learn(3)
    scores = stream.scores(stream.embed(TEST_IDS))
    assert all(values.is_cuda and values.isfinite().all() for values in scores.values())
    assert (scores["HC-SOINN+STAR"].argmax(1).cpu().numpy() == stream.data.test.labels).mean() > 0.8


def test_a_linear_layer_alone_needs_no_pass_over_the_training_images(tiny, monkeypatch):
    seen, scores = [], []
    for use_ncm in (True, False):
        stream = Stream(tiny, "coda_prompt", use_ncm=use_ncm)
        monkeypatch.setattr(stream.train, "keep", lambda ids: None)
        seen.append(len(stream.learn().train.rows[0]))
        scores.append(stream.scores(stream.embed())["FC"])
    assert seen[0] == len(stream.data.train.ids_of(stream.tasks[0])) > seen[1] == 4
    assert_close(*scores, atol=0, rtol=0)


@pytest.mark.parametrize("use_ncm", [True, False])
def test_weights_that_the_last_step_ruins_end_the_run(use_ncm, tiny, monkeypatch):
    stream = Stream(tiny, "coda_prompt", use_ncm=use_ncm)
    monkeypatch.setattr(stream.learner, "fit", lambda task: stream.learner.pools.apply(_ruin) and [0])
    with pytest.raises(UserError, match="features became NaN or infinite in task 0"):
        stream.learn()


def _ruin(module):
    for parameter in module.parameters(recurse=False):
        parameter.data.fill_(torch.nan)
