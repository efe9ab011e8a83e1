"""iCaRL, DER, FOSTER and MEMO, against stock timm and their losses written out."""

import json
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hcsoinn import load
from hcsoinn.backbone.names import IN21K
from hcsoinn.models import foster
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.models.families import rehearsal
from hcsoinn.models.families.memory import Memory
from hcsoinn.models.task import Batch
from hcsoinn.utils.errors import UserError
from scripts.paper.rehearsal import Table7
from scripts.paper.runs import Recipe
from tests.helpers import Stream, as_options, copy_classes
from tests.inspection import CLOSE, scramble, watch_task
from tests.studies import reproduce

METHODS = ["icarl", "der", "foster", "memo"]
IDS = np.array([0, 7, 13, 18, 19, 24, 29])  # three images of the first task, and four of the second
LABELS = torch.tensor([0, 1, 2, 3, 3, 4, 4])


@pytest.fixture(scope="module")
def keys(tiny, small):
    return tiny | small | {"max_epochs": 1, "fixed_memory": True, "memory_per_class": 2, "use_ncm": False}


def second_task(stream):
    """The learner after the first task, and each phase of the second: with its loss, once its weights are scrambled."""
    first, phases = deepcopy(stream.learn().learner), []
    images, labels = next(stream.train.loader([IDS]))

    @torch.no_grad()
    def phase(learner, task, parameters, objective, plan):
        start, trained = deepcopy(learner), scramble(torch.nn.ParameterList(parameters))
        loss = objective(Batch(images, labels, learner.backbone)).loss
        phases.append(SimpleNamespace(start=start, now=deepcopy(learner), loss=loss, ids=task.ids, plan=plan))
        phases[-1].last_layer = trained[-2].clone(), trained[-1].clone()

    with patch.object(rehearsal, "train", phase):
        stream.learn()
    return first, images, phases


def cross_entropy(logits, labels):
    return -logits.log_softmax(1)[range(len(labels)), labels].mean()


def soft_loss(logits, targets, temperature):
    return -(targets * (logits / temperature).log_softmax(1)).sum(1).mean()


def moved_modules(seen, depth=2):
    return {".".join(name.split(".")[:depth]) for name in seen.moved if not name.startswith(("memory", "exemplar"))}


def test_icarl_distils_the_network_that_the_task_found(keys):
    first, images, (phase,) = second_task(Stream(keys, "icarl", T=3))
    logits, teacher = (each.head(each.vit.model(images)) for each in (phase.now, first))
    expected = cross_entropy(logits, LABELS) + soft_loss(logits[:, :3], (teacher / 3).softmax(1), 3)
    assert_close(phase.loss, expected, **CLOSE)
    assert sorted(phase.ids) == sorted([*first.stored_images(), *range(18, 30)])


def memo_features(learner, images):
    trunk = learner.trunk.vit.model
    tokens = trunk.blocks(trunk._pos_embed(trunk.patch_embed(images)))
    return [branch.norm(branch.block(tokens))[:, 0] for branch in learner.branches]


@pytest.mark.parametrize(("name", "changes"), [("der", {}), ("memo", {"alpha_aux": 0.3})])
def test_an_expanding_method_adds_the_auxiliary_loss_of_its_newest_branch(name, changes, keys):
    first, images, (phase,) = second_task(Stream(keys, name, **changes))
    old, new = memo_features(phase.now, images) if name == "memo" else (vit.model(images) for vit in phase.now.branches)
    main = cross_entropy(phase.now.head(torch.cat([old, new], dim=1)), LABELS)
    auxiliary = cross_entropy(F.linear(new, *phase.last_layer), torch.tensor([0, 0, 0, 1, 1, 2, 2]))
    assert_close(phase.loss, main + changes.get("alpha_aux", 1) * auxiliary, **CLOSE)
    assert_close(phase.start.branches[1].state_dict(), first.branches[0].state_dict(), atol=0, rtol=0)
    assert torch.equal(phase.start.head.weight[:3, :64], first.head.weight)
    assert torch.equal(phase.start.head.bias, torch.cat([first.head.bias, torch.zeros(2)]))


def test_foster_boosts_and_then_compresses_with_class_weights(keys):
    first, images, (boost, compress) = second_task(Stream(keys, "foster", beta1=0.5, beta2=0.8, lambda_okd=0.7))

    def weights(beta):
        inverse = torch.tensor([(1 - beta) / (1 - beta**count) for count in (2, 2, 2, 6, 6)])
        return 5 * inverse / inverse.sum()

    old, new = first.student.model(images), boost.now.new.model(images)
    logits = boost.now.head(torch.cat([old, new], dim=1))
    expected = cross_entropy(logits / weights(0.5), LABELS) + cross_entropy(F.linear(new, *boost.last_layer), LABELS)
    expected += 0.7 * soft_loss(logits[:, :3], (first.student_head(old) / 2).softmax(1), 2)
    assert_close(boost.loss, expected, **CLOSE)

    targets = F.normalize((logits / 2).softmax(1) * weights(0.8), p=1)
    student = compress.now.student_head(compress.now.student.model(images))
    assert_close(compress.loss, soft_loss(student, targets, 2), **CLOSE)
    assert_close(compress.start.student.state_dict(), first.student.state_dict(), atol=0, rtol=0)
    assert (boost.plan.weight_decay, compress.plan.weight_decay) == (5e-4, 0)


def test_fosters_options_zero_a_block_and_align_the_rows(keys):
    options = {"oofc": "az", "is_teacher_wa": True, "is_student_wa": True, "wa_value": 0.25}
    learner = Stream(keys, "foster", **options).learn(2).learner
    assert not learner.head.weight[3:, :64].any()
    assert learner.head.weight[3:, 64:].all()
    for head in (learner.head, learner.student_head):
        norms = head.weight.norm(dim=1)
        assert (norms[3:].mean() / norms[:3].mean()).item() == pytest.approx(0.25**1.5, rel=1e-5)


def test_fosters_class_weights_on_the_last_cifar_task():
    weights = foster.class_weights(torch.tensor([20] * 90 + [500] * 10), 0.96)
    assert weights[[0, -1]].tolist() == pytest.approx([1.046, 0.584], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "changes", "moved", "changed"),
    [
        ("der", {}, {"branches.1"}, [1]),
        ("memo", {}, {"branches.1"}, [1]),
        ("memo", {"train_base": True}, {"branches.1", "trunk.vit"}, [0, 1]),
        ("memo", {"train_adaptive": True}, {"branches.0", "branches.1"}, [0, 1]),
    ],
)
def test_old_branches_stay_frozen_unless_asked(name, changes, moved, changed, keys):
    seen = watch_task(Stream(keys, name, **changes).learn())
    assert moved_modules(seen) == {*moved, "head.weight", "head.bias"}
    assert list(seen.changed) == changed


def test_memo_starts_as_the_pretrained_vit_unless_asked(keys):
    stream, random = (Stream(keys, "memo", init_epoch=0, random_last_block=flag).learn() for flag in (False, True))
    assert_close(stream.embed()[:, 0], stream.stock_features(), **CLOSE)
    assert not torch.allclose(random.embed(), stream.embed(), atol=0.01)
    assert [len(each.learner.caveats()) for each in (stream, random)] == [0, 1]


@pytest.mark.parametrize("name", METHODS)
def test_nme_is_the_cosine_to_the_mean_of_the_stored_images_as_they_are_now(name, keys):
    stream = Stream(keys, name).learn(2)
    learner, ids = stream.learner, np.array(sorted(stream.learner.stored_images()))
    images, labels = next(stream.train.loader([ids]))
    assert labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    own = [0] if name == "icarl" else [0, 1]
    units = F.normalize(learner.embed(Batch(images, labels, learner.backbone), own).flatten(1))
    expected = F.cosine_similarity(stream.embed()[:, own].flatten(1)[:, None], units.view(5, 2, -1).mean(1), dim=2)
    assert_close(stream.scores(stream.embed())["NME"], expected, **CLOSE)


def test_the_memory_herds_new_classes_and_cuts_old_ones():
    features = torch.randn(43, 8, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 44)[:, None]

    def herded(ids, count):
        units, chosen = F.normalize(features), []
        for _ in range(count):
            left = [id_ for id_ in ids if id_ not in chosen]
            chosen.append(min(left, key=lambda id_: (units[ids].mean(0) - units[[*chosen, id_]].mean(0)).norm()))
        return chosen

    memory, ids, labels = Memory(), torch.arange(43), torch.arange(43) // 20
    memory.choose(ids[:20], labels[:20], features[:20], quota=12)
    assert memory.ids.tolist() == herded(range(20), 12)
    memory.choose(ids[20:], labels[20:], features[20:], quota=4)
    assert memory.ids.tolist() == herded(range(20), 4) + herded(range(20, 40), 4) + herded(range(40, 43), 3)
    assert memory.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 3


def test_a_shared_memory_shrinks_and_is_refused_when_a_class_would_get_nothing(keys):
    stream = Stream(keys, "memo", fixed_memory=False, memory_size=15)
    counts = [stream.learn().learner.memory.labels.bincount().tolist() for _ in range(3)]
    assert counts == [[5] * 3, [3] * 5, [2] * 6]
    with pytest.raises(UserError, match="memory_size: 2 is less than one image a class"):
        Stream(keys, "memo", fixed_memory=False, memory_size=2).learn()


@pytest.mark.parametrize("change", [{"memory_size": 0}, {"memory_per_class": None, "fixed_memory": True}])
def test_a_config_with_no_memory_is_refused(change, refusal):
    assert next(iter(change)) in refusal("--config=icarl", "--dry-run", *as_options(change))


def test_the_first_task_has_a_schedule_of_its_own():
    keys = {"model_name": "memo", "init_epoch": 3, "init_lr": 1, "init_milestones": [1], "epochs": 3, "lrate": 2}
    settings, _ = make_settings(keys | {"milestones": [1, 2], "lrate_decay": 0.5})
    first, later = map(settings.task_plan, (0, 1))
    assert (first.rates, first.weight_decay) == ([1, 0.1, 0.1], 5e-4)
    assert (later.rates, later.weight_decay) == ([2, 1, 0.5], 2e-4)
    settings, _ = make_settings(keys | {"scheduler": "cosine", "t_max": 2})
    assert settings.task_plan(0).rates == pytest.approx([1, 0.75, 0.25])
    assert settings.task_plan(1).rates == pytest.approx([2, 1, 0])


def test_the_results_give_the_bytes_of_the_images_that_each_head_needs(keys, cli):
    star = {"use_hc_soinn": True, "use_feature_alignment": True, "use_whitening": False}
    assert cli("--config=icarl", *as_options(keys | star), "--output=out")[0] == 0
    heads = json.loads(Path("out/seed_1/results.json").read_text())["heads"]
    pixels = load("out/seed_1/model")._state.index.pixels
    stored = {name: (head["stored_images"], head["stored_image_bytes"]) for name, head in heads.items()}
    assert stored["FC"] == stored["NME"] == (12, 12 * pixels[min(pixels)].size)
    assert stored["HC-SOINN+STAR"] == (len(pixels), sum(image.size for image in pixels.values()))
    assert len(pixels) > 12
    assert "Average Accuracy (NME)" in Path("out/seed_1/run.log").read_text()


def test_learn_rehearses_the_saved_pixels_and_herds_later_images_in(learn, pictures, tmp_path):
    options = as_options({"model_name": "icarl", "max_epochs": 1, "fixed_memory": True, "memory_per_class": 3})
    first = copy_classes(pictures, tmp_path / "first", [0, 1], "[01].png")
    learn("m", first, *options, "--keep-images")
    first.rename(tmp_path / "gone")
    with patch.object(rehearsal, "train", wraps=rehearsal.train) as train:
        learn("m", copy_classes(pictures, tmp_path / "second", [0, 2, 3], "[2345].png"))
    assert sorted(train.call_args.args[1].labels.tolist()) == [0, 0, 0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]
    assert load("m")._state.learner.memory.labels.bincount().tolist() == [3, 2, 3, 3]


def test_table7_has_the_papers_setting():
    for method in Table7.methods:
        (run,) = Table7().runs("inr", method)
        run.configure(Recipe({}, quick=False, as_published=False))
        assert (run.settings.backbone_type, run.settings.init_cls, run.settings.increment) == (IN21K, 20, 20)
        assert method == "sema" or run.settings.quota(20) == run.settings.quota(200) == 20


def test_table7_shows_what_each_head_stores(tiny, small, tmp_path):
    keys = tiny | small | {"max_epochs": 1, "increment": 3}
    status, rows = reproduce("table7", tmp_path, "--dataset", "cifar", "--method", "foster", "aper_adapter", keys=keys)
    stored = {(row["Method"], row["Head"]): (row["Images a class"], row["Images (MB)"]) for row in rows}
    assert status == 0
    for head in ("FC", "NME", "FC-student"):
        assert stored["FOSTER", head] == (
            "6.00",
            f"{36 * 33 * 33 * 3 / 1e6:.2f}",
        )  # the test view's size before its crop
    assert stored["APER", "HC-SOINN"] == ("0.00", "0.00")
