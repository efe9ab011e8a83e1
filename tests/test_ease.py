"""EASE: a subspace for each task, the prototypes that are synthesised there, and the weighted score of every head."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hcsoinn import HCSOINN
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.models.task import Task
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream
from tests.inspection import CLOSE, adapter_features, blocks_run, scramble, training_features, watch_task

TASK_OF = [0, 0, 0, 1, 1, 2]  # by class
CHOICES = [
    {},
    {"recalc_sim": False, "alpha": 0.6},
    {"use_init_ptm": True, "beta": 0.3},
    {"use_diagonal": True, "use_init_ptm": True, "beta": 0.3},
    {"use_reweight": False},
    {"use_reweight": False, "use_diagonal": True},
]


def test_a_task_trains_a_fresh_set_and_leaves_the_older_ones(tiny):
    stream = Stream(tiny, "ease")
    tasks = [watch_task(stream), watch_task(stream)]
    for index, seen in enumerate(tasks):
        own = {name for name in seen.start if name.startswith(f"sets.{index}.")}
        assert seen.moved == own | {"prototypes", "counts"}
        assert list(seen.changed) == []
        assert {name for name in own if seen.start[name].any()} == {name for name in own if "down.weight" in name}
    first, second = (seen.start[f"sets.{index}.adapters.0.down.weight"] for index, seen in enumerate(tasks))
    assert F.cosine_similarity(first.flatten(), second.flatten(), dim=0).abs() < 0.1


def test_untrained_subspaces_are_stock_timms(tiny):
    stream = Stream(tiny, "ease", init_epochs=0, use_init_ptm=True).learn(2)
    assert_close(stream.embed(), stream.stock_features()[:, None].expand(-1, 3, -1), **CLOSE)


def test_old_test_images_pass_through_the_new_set_alone_and_sets_share_block_0(tiny):
    stream = Stream(tiny, "ease", init_epochs=0).learn(2)
    ids = stream.data.test.ids_of(stream.tasks[0])
    assert blocks_run(stream, lambda: stream.test(ids, range(2))) == [1] + [2] * 11
    stream.learn()
    assert blocks_run(stream, lambda: stream.test(ids, range(3))) == [1] * 12


def unlike_subspaces(tiny, model_name="ease_hcsoinn", **changes):
    """Three tasks, whose sets are drawn at random and so differ far more than two steps of training make them."""
    stream = Stream(tiny, model_name, use_whitening=False, **changes)

    def fit(task):
        for _ in range(4):
            scramble(stream.learner.sets[-1])
        return []

    stream.learner.fit = fit
    return stream.learn(3)


@pytest.fixture(scope="module", params=CHOICES, ids=lambda choice: "-".join(choice) or "shipped")
def stream(request, tiny):
    return unlike_subspaces(tiny, hcsoinn_alpha=0.3, **request.param)


def test_each_subspace_is_the_vit_with_one_set(stream):
    learner, images = stream.learner, stream.batch().images
    expected = [stream.stock_features()] * stream.settings.use_init_ptm
    expected += [adapter_features(learner.backbone.model, images, own) for own in learner.sets]
    assert_close(stream.embed(), torch.stack(expected, dim=1), **CLOSE)


def plain_prototypes(stream):
    """P[class, subspace], one entry and one donor at a time."""
    features, labels = training_features(stream)
    real = torch.stack([features[labels == label].mean(0) for label in range(6)])
    prototypes, offset = real.clone(), int(stream.settings.use_init_ptm)
    for (label, i), j in product(enumerate(TASK_OF), range(3)):
        if j > i:
            donors = [d for d, task in enumerate(TASK_OF) if task == j or (task > j and stream.settings.recalc_sim)]
            odds = [F.cosine_similarity(real[label, i + offset], real[d, i + offset], dim=0).exp() for d in donors]
            mixed = sum(odd * real[d, j + offset] for odd, d in zip(odds, donors, strict=True))
            prototypes[label, j + offset] = mixed / sum(odds)
    return prototypes


def plain_score(settings, features, vector, task):
    """Features [n, subspaces, D] against one vector [subspaces, D] of a task's class."""
    tasks = [None] * settings.use_init_ptm + [0, 1, 2]
    if settings.use_diagonal:
        vector = vector * torch.tensor([j in (None, task) for j in tasks])[:, None]
    if not settings.use_reweight:
        return F.cosine_similarity(features.flatten(1), vector.flatten()[None])
    weights = [settings.beta if j is None else 1 if j == task else settings.alpha / 2 for j in tasks]
    return sum(w * F.cosine_similarity(features[:, j], vector[j][None]) for j, w in enumerate(weights))


def test_old_classes_get_a_softmax_mix_of_later_classes_prototypes(stream):
    assert_close(stream.learner.prototypes, plain_prototypes(stream), **CLOSE)


def test_a_score_weighs_each_subspace_by_the_classs_task(stream):
    features, classes = stream.embed(), zip(plain_prototypes(stream), TASK_OF, strict=True)
    expected = torch.stack([plain_score(stream.settings, features, *each) for each in classes], dim=1)
    scores = stream.scores(features)
    assert_close(scores["FC"], expected)
    assert_close(scores["NCM"], expected)


def test_nodes_span_their_tasks_subspaces_and_borrow_the_later_ones(stream):
    queries, (features, labels) = stream.embed(), training_features(stream)
    scores = stream.scores(queries)
    for label, (prototype, task) in enumerate(zip(plain_prototypes(stream), TASK_OF, strict=True)):
        known = stream.settings.use_init_ptm + task + 1
        alone = HCSOINN().fit(features[labels == label, :known].flatten(1), labels[labels == label])
        nodes = torch.tensor(alone.nodes_) * torch.tensor(alone.raw_nodes_).norm(dim=1, keepdim=True)
        extended = [torch.cat([node.view(known, -1), prototype[known:]]) for node in nodes]
        local = torch.stack([plain_score(stream.settings, queries, node, task) for node in extended]).amax(0)
        assert_close(scores["HC-SOINN"][:, label], 0.3 * scores["FC"][:, label] + 0.7 * local, **CLOSE)


def test_more_images_of_known_classes_give_the_prototypes_of_all_of_them_together(tiny):
    stream = unlike_subspaces(tiny, "ease")
    learner, expected = stream.learner, plain_prototypes(stream)
    learner.counts.zero_()
    for part, (index, classes) in product((slice(2), slice(2, None)), enumerate(stream.tasks)):
        ids = stream.data.train.ids_of(classes).reshape(-1, 6)[:, part].ravel()
        learner.remember(Task(index, classes, ids, stream.train.loader, stream.train, learner.backbone))
    assert_close(learner.prototypes, expected, **CLOSE)


def test_at_alpha_one_the_plugin_is_ease_under_the_forks_switch_too(tiny):
    stream = unlike_subspaces(tiny, "ease", use_hc_soinn=True, hcsoinn_alpha=1.0)
    scores = stream.scores(stream.embed())
    assert_close(scores["HC-SOINN"], scores["FC"])


def test_with_late_nodes_only_the_newest_classes_score_as_in_ease(tiny):
    stream = unlike_subspaces(tiny, hcsoinn_late_nodes=True)
    scores = stream.scores(stream.embed())
    assert torch.isclose(scores["HC-SOINN"], scores["FC"], atol=1e-6).all(0).tolist() == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"init_cls": 50, "later_epochs": 2, "later_lr": 0.5}, [0.5, 0.25]),
        ({"init_cls": 50, "later_epochs": 0, "later_lr": 0}, [1, 0.75, 0.25]),
        ({"later_epochs": 2, "later_lr": 0.5}, [1, 0.75, 0.25]),
        ({"scheduler": "constant"}, [1, 1, 1]),
        ({"scheduler": "steplr", "init_milestones": [1, 2], "init_lr_decay": 0.5}, [1, 0.5, 0.25]),
    ],
)
def test_the_rates_of_a_later_task(keys, rates):
    settings, _ = make_settings({"model_name": "ease", "init_epochs": 3, "init_lr": 1.0, **keys})
    assert settings.task_plan(1).rates == pytest.approx(rates)
    assert len(settings.task_plan(0).rates) == 3


def test_later_keys_are_reported_as_unused_where_all_tasks_are_alike():
    keys = {"model_name": "ease", "later_epochs": 20}
    assert make_settings(keys)[1] == ["later_epochs (as init_cls equals increment)"]
    assert make_settings({**keys, "init_cls": 50})[1] == []


@pytest.mark.parametrize(("key", "value"), [("use_old_data", True), ("moni_adam", True), ("scheduler", "steplr")])
def test_what_cannot_run_is_refused_by_its_key(key, value):
    with pytest.raises(UserError, match=f"^{key}: "):
        make_settings({"model_name": "ease", key: value})
