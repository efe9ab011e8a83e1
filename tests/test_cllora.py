"""CL-LoRA: the shared and the specific LoRA, the two steps of a batch, and a branch for each task's classes."""

from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.testing import assert_close

from hcsoinn import HCSOINN
from hcsoinn.backbone.lora import LoRASet
from hcsoinn.convs.linears import CosineLinear
from hcsoinn.models import cllora
from hcsoinn.models.task import Task
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream
from tests.inspection import CLOSE, blocks_run, scramble, training_features, watch_task


@pytest.fixture(scope="module")
def run(tiny):
    """Two tasks, and the training features as they were after each."""
    stream = Stream(tiny, "cllora_hcsoinn", init_lr=0.3, star_lambda=1.0, use_whitening=False)
    run = SimpleNamespace(stream=stream, tasks=[], features=[])
    for _ in range(2):
        run.tasks.append(watch_task(run.stream))
        run.features.append(training_features(run.stream))
    return run


def test_a_task_trains_the_shared_up_matrices_and_all_of_its_own_lora(run):
    for index, seen in enumerate(run.tasks):
        shared = {f"shared.loras.{block}.up" for block in range(6)}
        own = {name for name in seen.start if name.startswith(f"specific.{index}.")}
        assert len(own) == 6 * 2 + 1
        assert {name for name in seen.moved if not name.startswith("prototypes")} == shared | own
        assert list(seen.changed) == list(range(index))


def test_a_lora_starts_with_orthonormal_rows_of_a_uniform_draw_and_no_effect():
    torch.manual_seed(0)
    loras = LoRASet(range(6), 768, 8, [1, 0, 1], weighted=True).requires_grad_(False)
    assert sum(values.numel() for values in [*loras.parameters(), *loras.ups()]) == 221_202  # with a shared set's A
    assert 0.5 <= loras.block_weights.min() < loras.block_weights.max() <= 1.5
    for lora in loras.loras:
        assert not lora.up.any()
        assert_close(lora.down @ lora.down.mT, torch.eye(8).expand(2, -1, -1))
        assert (lora.down[:, 0].sum(1).abs() / 768**0.5).tolist() == pytest.approx([0.87, 0.87], abs=0.02)


def test_untrained_branches_are_stock_timms(tiny):
    stream = Stream(tiny, "cllora", init_epochs=0).learn(2)
    assert_close(stream.embed(), stream.stock_features()[:, None].expand(-1, 2, -1), **CLOSE)


def plain_features(learner, images, sets, depth=12):
    """Every token through timm's own blocks, with s·A·B added to the weights of q, k and v."""
    model, deltas = learner.backbone.model, {}
    for own in sets:
        for place, (block, lora) in enumerate(zip(own.blocks, own.loras, strict=True)):
            scales = [1, 1, 1] if own.block_weights is None else own.block_weights[place]
            products = iter(lora.up @ lora.down)
            flagged = zip(scales, learner.settings.msa, strict=True)
            deltas[block] = torch.cat([s * next(products) if on else torch.zeros(192, 192) for s, on in flagged])
    x = model._pos_embed(model.patch_embed(images))
    for index, block in enumerate(model.blocks[:depth]):
        x = functional_call(block, {"attn.qkv.weight": block.attn.qkv.weight + deltas.get(index, 0)}, x)
    return model.norm(x)[:, 0]


def scrambled(tiny, **changes):
    """A learner that has grown three branches, none of which is a no-op."""
    stream = Stream(tiny, "cllora", **changes)
    for classes in stream.tasks:
        stream.source.grow(classes)
    scramble(stream.learner.shared)
    scramble(stream.learner.specific)
    return stream


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"msa": [0, 1, 1], "general_pos": [0, 1], "specfic_pos": [9, 4], "use_block_weight": False},
        {"general_pos": [], "specific_pos": [0]},
        {"general_pos": list(range(12)), "specific_pos": []},
    ],
)
def test_a_branch_is_the_shared_lora_with_one_tasks_own(tiny, changes):
    stream = scrambled(tiny, **changes)
    learner, images = stream.learner, stream.batch().images
    expected = [plain_features(learner, images, [learner.shared, own]) for own in learner.specific]
    assert_close(stream.embed(), torch.stack(expected, dim=1), **CLOSE)


def test_branches_share_the_first_blocks_and_a_task_embeds_its_images_in_its_own_alone(tiny):
    stream = Stream(tiny, "cllora", init_epochs=0).learn()
    assert blocks_run(stream, stream.learn) == [1] * 12
    assert blocks_run(stream, stream.embed) == [1] * 6 + [2] * 6


def plain_training(learner, head, batch, rates):
    """The last task on one batch an epoch: two steps of one optimiser, both from the same weights."""
    teacher, ups, own = deepcopy(learner.shared), learner.shared.ups(), learner.specific[-1]
    trained = [*ups, *head.parameters(), *own.parameters()]
    optimizer = torch.optim.SGD(trained, momentum=0.9, weight_decay=learner.settings.weight_decay)
    for rate in rates:
        logits = head(plain_features(learner, batch.images, [learner.shared, own]))
        weights = [each.block_weights.flatten() for each in learner.specific]
        overlaps = [F.cosine_similarity(weights[-1], old, dim=0).abs() for old in weights[:-1]]
        loss = F.cross_entropy(logits, batch.labels - 3) + 1e-4 * sum(overlaps) / len(overlaps)
        second = torch.autograd.grad(loss, trained)

        new, old = (head(plain_features(learner, batch.images, [each], 6)) for each in (learner.shared, teacher))
        first = torch.autograd.grad(5 * F.cross_entropy(new / 2, (old / 2).softmax(1)), trained, allow_unused=True)
        for grads, remembered in zip(first, teacher.ups(), strict=False):
            for grad, matrix in zip(grads, remembered.detach(), strict=True):
                grad *= (192 * matrix.norm(dim=1) / matrix.norm(dim=1).sum())[:, None]

        optimizer.param_groups[0]["lr"] = rate
        for grads in (first, second):
            for parameter, grad in zip(trained, grads, strict=True):
                parameter.grad = grad
            optimizer.step()


def test_a_batch_takes_a_reassigned_distillation_step_and_then_a_classification_step(tiny):
    keys = {"init_epochs": 3, "max_epochs": None, "init_lr": 1.0, "weight_decay": 0.01}
    stream = scrambled(tiny, **keys)
    ours, batch, head = stream.learner, stream.batch([9, 10, 12, 13]), CosineLinear(192, 3)
    plain, plain_head = deepcopy((ours, head))
    plain_training(plain, plain_head, batch, [1.0, 0.75, 0.25])

    task = Task(2, range(3, 6), stream.data.train.ids_of(range(1)), stream.train.loader, None, ours.backbone)
    with (
        patch.object(cllora, "throwaway_head", return_value=head),
        patch.object(Task, "augmented", return_value=[batch] * 3),
    ):
        ours.fit(task)
    assert_close((ours.state_dict(), head.state_dict()), (plain.state_dict(), plain_head.state_dict()))


def test_a_teacher_that_never_trained_reassigns_nothing():
    assert torch.equal(cllora.reassignment(torch.zeros(2, 4, 3)), torch.ones(2, 4, 1))


def test_block_weights_overlap_by_their_mean_absolute_cosine():
    weights = torch.tensor([[[-2.0, 0, 0]], [[0, 0, 1]], [[3, 4, 0]]])
    assert cllora.overlap(list(weights)) == pytest.approx((0.6 + 0) / 2)


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, [3] * 6 + [2] * 6),  # the student is the main pass, and only the teacher is another
        ({"use_distillation": False, "use_block_weight": False}, [2] * 12),
        ({"general_pos": []}, [2] * 12),
        ({"specific_pos": []}, [3] * 6 + [2] * 6),
    ],
)
def test_each_ablation_trains_with_no_pass_to_spare(tiny, changes, passes):
    stream = Stream(tiny, "cllora", max_epochs=1, **changes).learn()
    assert blocks_run(stream, stream.learn) == passes  # one of them embeds the task's images
    assert stream.learner.scores(stream.embed()).isfinite().all()


def test_a_class_is_scored_in_its_tasks_branch_as_that_was_when_the_task_ended(run):
    queries = run.stream.embed()
    scores = run.stream.scores(queries)
    for task, (features, labels) in enumerate(run.features):
        for label in run.stream.tasks[task]:
            own = features[labels == label, task]
            nodes = HCSOINN().fit(own, labels[labels == label]).class_scores(queries[:, task])[:, 0]
            assert_close(scores["FC"][:, label], F.cosine_similarity(queries[:, task], own.mean(0)[None]))
            assert_close(scores["HC-SOINN"][:, label], nodes, **CLOSE)
    assert_close(scores["NCM"], scores["FC"])


def test_star_moves_a_node_as_its_anchor_moved_in_the_same_branch(run):
    drift = run.features[1][0][:18, 0] - run.features[0][0][:, 0]  # of the first task's images, in its branch
    heads = run.stream.pipeline.heads
    moved, unmoved = (heads[name].classifiers[range(1)].raw_nodes_ for name in ("HC-SOINN+STAR", "HC-SOINN"))
    assert drift.norm(dim=1).min() > 0.01
    assert torch.cdist(torch.tensor(moved - unmoved), drift).amin(1).max() < 1e-3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("msa", [0, 0, 0]),
        ("general_pos", [0, 2]),
        ("specific_pos", [5, 6]),
        ("specific_pos", [12]),
        ("ffn_num", 193),
        ("use_init_ptm", True),
        ("hcsoinn_feature_mode", "full"),
    ],
)
def test_what_cannot_run_is_refused_by_its_key(tiny, key, value):
    with pytest.raises(UserError, match=f"^{key}: "):
        Stream(tiny, "cllora", **{key: value})
