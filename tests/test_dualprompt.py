"""DualPrompt: which slot an image gets, and which weights a task trains."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hcsoinn.backbone.dualprompt import ExpertPool
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream, write_config
from tests.inspection import assert_restores, prefixed_features, watch_task

SHARED = {"general.prompt", "fc.weight", "fc.bias"}


@pytest.fixture(scope="module")
def run(tiny):
    stream = Stream(tiny, "dualprompt")
    return SimpleNamespace(stream=stream, tasks=[watch_task(stream), watch_task(stream)])


def test_a_task_trains_the_general_prompt_its_own_slot_and_its_own_rows(run):
    for index, seen in enumerate(run.tasks):
        assert seen.moved == SHARED | {f"experts.prompts.{index}", f"experts.keys.{index}"}
        assert list(seen.changed) == [0]
    assert torch.equal(run.tasks[1].end["fc.weight"][:3], run.tasks[0].end["fc.weight"])


def test_prompts_start_uniform_and_a_later_slot_copies_the_prompt_but_not_the_key(run):
    first, second = (seen.start for seen in run.tasks)
    assert first["general.prompt"].shape == (2, 2, 5, 192)
    assert first["experts.prompts.0"].shape == (3, 2, 5, 192)
    for values in (first["general.prompt"], first["experts.prompts.0"], second["experts.keys.1"]):
        assert values.abs().max() <= 1
        assert values.std() == pytest.approx(3**-0.5, rel=0.1)
    assert first["fc.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert not first["fc.bias"].any()
    assert torch.equal(second["experts.prompts.1"], run.tasks[0].end["experts.prompts.0"])
    assert F.cosine_similarity(second["experts.keys.1"], second["experts.keys.0"], dim=0).abs() < 0.3


def test_without_prompts_the_features_are_stock_timms(tiny):
    stream = Stream(tiny, "dualprompt", g_prompt_layer_idx=[], e_prompt_layer_idx=[]).learn()
    assert_close(stream.embed()[:, 0], stream.stock_features(), atol=1e-4, rtol=1e-4)


@pytest.fixture
def two_slots(tiny):
    """Unlike prompts, whose keys are the queries of test images 0 and 3."""
    stream = Stream(tiny, "dualprompt")
    for classes in stream.tasks[:2]:
        stream.source.grow(classes)
    experts = stream.learner.experts.requires_grad_(False)
    experts.prompts[1].uniform_(-1, 1)
    for key, query in zip(experts.keys, stream.stock_features([0, 3]), strict=True):
        key.copy_(query)
    return stream


def plain_features(learner, images, slots):
    prefixes = [dict(enumerate([*learner.general.prompt, *learner.experts.prompts[slot]])) for slot in slots]
    return torch.stack([prefixed_features(learner.backbone.model, *one) for one in zip(images, prefixes, strict=True)])


def test_each_image_gets_the_keys_and_values_of_its_closest_slot(two_slots):
    ids = [0, 3, 3, 0]
    expected = plain_features(two_slots.learner, two_slots.batch(ids).images, [0, 1, 1, 0])
    assert_close(two_slots.embed(ids)[:, 0], expected, atol=1e-4, rtol=1e-4)


def test_training_forces_the_tasks_slot_and_pulls_its_key(two_slots):
    learner, ids = two_slots.learner, [0, 3]
    batch = two_slots.batch(ids)
    batch.labels = torch.tensor([4, 3])
    logits = learner.fc(plain_features(learner, batch.images, [1, 1]))[:, 3:]
    match = F.cosine_similarity(two_slots.stock_features(ids), learner.experts.keys[1][None]).mean()
    step = learner.objective(SimpleNamespace(classes=range(3, 5)), batch)
    assert_close(step.loss, F.cross_entropy(logits, torch.tensor([1, 0])) - 0.1 * match)


@pytest.mark.parametrize(("own", "winner"), [([2, 1, 2], 2), ([2, 1, 1, 2, 0], 1)])
def test_a_vote_gives_all_the_commonest_slot_and_a_tie_the_lowest(own, winner):
    pool = ExpertPool([0], length=1, width=3).requires_grad_(False)
    for slot in range(3):
        pool.grow()
        pool.keys[slot].data = torch.eye(3)[slot]
        pool.prompts[slot].data.fill_(slot)
    hooks, match = pool(torch.eye(3)[own], vote=True)
    assert (hooks[0].prefix[0] == winner).all()
    assert match.tolist() == [slot == winner for slot in own]


def test_past_size_a_task_retrains_an_old_slot(tiny):
    stream = Stream(tiny, "dualprompt", size=1).learn()
    assert stream.learner.caveats() == []
    assert watch_task(stream).moved == SHARED | {"experts.prompts.0", "experts.keys.0"}
    assert len(stream.learner.experts.keys) == 1


def test_by_default_each_task_has_a_slot_and_each_image_its_own_choice(run):
    learner = run.stream.learner
    assert (len(learner.experts.keys), learner.embed_batch_size, learner.caveats()) == (2, None, [])


def test_faults_asked_for_by_name_mark_the_results(tiny, cli, tmp_path):
    keys = {**tiny, "model_name": "dualprompt_hcsoinn", "size": 2, "batchwise_prompt": True}
    assert cli("--config", write_config(tmp_path / "config.json", keys), "--output", "out")[0] == 0
    results = json.loads((tmp_path / "out/seed_1/results.json").read_text())
    assert {"batchwise_prompt", "size"} <= {note.split(":")[0] for note in results["notes"]}
    assert "HC-SOINN+STAR" in results["heads"]


def test_a_vote_is_taken_in_batches_of_the_configs_size(tiny):
    assert Stream(tiny, "dualprompt", batchwise_prompt=True, batch_size=7).learner.embed_batch_size == 7


@pytest.mark.parametrize("changes", [{}, {"size": 1}])
def test_a_restored_learner_goes_on_identically(tiny, changes):
    assert_restores(tiny, "dualprompt", **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"e_prompt_layer_idx": [1]}, "named twice"), ({"e_prompt_layer_idx": [12]}, "is 11"), ({"top_k": 2}, "top_k")],
)
def test_impossible_prompts_are_refused(tiny, changes, message):
    with pytest.raises(UserError, match=message):
        Stream(tiny, "dualprompt", **changes)
