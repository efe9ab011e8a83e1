"""One suite over every method. What is particular to a method is tested in its own file."""

import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hcsoinn.models import training
from hcsoinn.models.engine import checks
from hcsoinn.models.engine.registry import method_names
from hcsoinn.models.engine.trial import trial_keys
from hcsoinn.models.heads.registry import HEADS, OWN
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.errors import UserError
from tests.helpers import ON_SIX_BLOCKS, Stream, needs_cuda

BASELINES = [name for name in method_names() if not name.endswith("_hcsoinn")]
SWITCHES = ("eval_fc", "use_hc_soinn", "use_feature_alignment", "use_hc_soinn_fc_fusion", "use_knn")
EVERY_HEAD = dict.fromkeys(SWITCHES, True)
TEST_IDS = np.arange(18)


@pytest.fixture(scope="module", params=BASELINES)
def subject(request, small, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("subject"), request.param
    return checks.Subject(
        trial_keys(folder, small | EVERY_HEAD | ON_SIX_BLOCKS.get(name, {}) | {"model_name": name}), folder
    )


@pytest.mark.parametrize("check", checks.METHOD_CHECKS)
def test_a_method_passes_the_checks(subject, check):
    assert {"FC", "HC-SOINN", "HC-SOINN+STAR", "HC-SOINN-W", "Fusion", "KNN"} <= subject.scores[-1].keys()
    check(subject)


def test_every_head_passes_the_checks(small, tmp_path):
    heads = [name for name, kind in HEADS.items() if kind != OWN and name != "RanPAC"]  # whose state takes 400 MB
    subject = checks.Subject(trial_keys(tmp_path, small | {"model_name": "coda_prompt", "heads": heads}), tmp_path)
    assert list(subject.scores[-1]) == heads
    for check in checks.HEAD_CHECKS:
        check(subject)


@pytest.mark.parametrize("name", [name for name in BASELINES if not name.startswith("simplecil")])
def test_each_phase_of_training_lowers_its_loss_and_moves_the_features(name, tiny, small, monkeypatch):
    """Flat colours are told apart without any training, so accuracy would not show a method that does nothing."""
    losses, train = [], training.train

    def measured(learner, task, parameters, objective, plan):
        trained = list(parameters)

        def loss():
            for parameter in trained:
                parameter.requires_grad_(True)
            with torch.random.fork_rng():
                torch.manual_seed(0)
                return objective(next(task.augmented([task.ids]))).loss.item()

        before = loss()
        train(learner, task, trained, objective, plan)
        losses.append((before, loss()))
        learner.requires_grad_(False)

    stream = Stream(tiny | small | ON_SIX_BLOCKS.get(name, {}), name, max_epochs=5, optimizer="adam", init_lr=1e-3)
    for module in [module for key, module in sys.modules.items() if key.startswith("hcsoinn.models")]:
        if getattr(module, "train", None) is train:
            monkeypatch.setattr(module, "train", measured)
    fit, moves = stream.learner.fit, []

    def watched(task):
        before, changed = stream.embed(), fit(task)
        moves.append((stream.embed() - before).abs().max())
        return changed

    monkeypatch.setattr(stream.learner, "fit", watched)
    stream.learn(2)
    assert losses and all(after < before for before, after in losses), losses
    assert min(moves[:1] if name.startswith("aper") else moves) > 1e-4  # APER trains in its first task alone


@needs_cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BASELINES)
def test_a_method_learns_on_a_gpu(name, precision, tiny):
    stream = Stream(tiny, name, device="cuda", precision=precision, **EVERY_HEAD).learn(3)
    scores = stream.scores(stream.embed(TEST_IDS))
    assert all(values.is_cuda and values.isfinite().all() for values in scores.values())
    untrained = Stream(tiny, name, device="cuda", precision=precision)
    for classes in stream.tasks:
        untrained.source.grow(classes)
    assert name.startswith("simplecil") or not torch.allclose(stream.embed(), untrained.embed(), atol=1e-4)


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


def test_the_whitened_head_reads_fosters_student_alone(tiny, small):
    stream = Stream(tiny | small, "foster", use_hc_soinn=True, lr=0.1, max_epochs=1).learn(2)
    features = stream.embed()
    without_teacher = torch.cat([torch.randn_like(features[:, :2]), features[:, 2:]], dim=1)
    assert_close(stream.scores(without_teacher)["HC-SOINN-W"], stream.scores(features)["HC-SOINN-W"])


def test_a_task_may_bring_images_of_known_classes_and_test_any_images(tiny, small):
    stream = Stream(tiny | small, "simplecil_hcsoinn")
    labels, first, tested = stream.data.train.labels, np.arange(0, 18, 2), np.array([0, 3, 9])
    stream.pipeline.run([TaskData(range(3), first, tested[:1], np.array([0]))])
    later = np.setdiff1d(np.arange(30), first)
    stream.pipeline.run([None, TaskData(range(3, 5), later, tested, np.array([0, 1, 1]))])
    features = stream.train(np.arange(30), [0])[:, 0]
    means = torch.stack([features[labels[:30] == label].mean(0) for label in range(5)])
    assert_close(stream.pipeline.heads["NCM"].classifiers[range(1)].means, means)
    assert_close(stream.learner.prototypes.means, means)
    assert stream.pipeline.histories["HC-SOINN"].by_task == [[100], [100, 100]]
