"""CODA-Prompt: its pool, its schedule, and which weights a task trains."""

import math
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hcsoinn.backbone.coda import OrthogonalRows
from hcsoinn.models.engine.factory import make_learner, make_preprocessing
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream
from tests.inspection import assert_restores, prefixed_features, watch_task

MATRICES = [f"pools.{block}.{name}" for block in range(5) for name in ("keys", "attention", "components")]
SMALL = {"prompt_param": [7, 4, 0.0]}  # two components for each of the three tasks


@pytest.fixture(scope="module")
def run(tiny):
    stream = Stream(tiny, "coda_prompt", batch_size=16, **SMALL)
    return SimpleNamespace(stream=stream, tasks=[watch_task(stream), watch_task(stream)])


def test_a_task_trains_its_own_components_and_rows(run):
    for index, seen in enumerate(run.tasks):
        assert seen.moved == {"fc.weight", "fc.bias"} | {f"{matrix}.parts.{index}" for matrix in MATRICES}
        assert list(seen.changed) == [0]
    assert torch.equal(run.tasks[1].end["fc.weight"][:3], run.tasks[0].end["fc.weight"])


def test_the_first_components_start_orthonormal(run):
    for matrix in MATRICES:
        rows = run.tasks[0].start[f"{matrix}.parts.0"]
        assert_close(rows @ rows.T, torch.eye(2))


def test_a_short_last_batch_is_dropped_unless_it_is_the_only_one(run):
    assert [seen.passes for seen in run.tasks] == [[[16, 16]], [[12, 12]]]  # of 18 and of 12 images, for two epochs


def test_without_pools_the_features_are_stock_timms(tiny):
    stream = Stream(tiny, "coda_prompt")
    del stream.learner.pools[:]
    assert_close(stream.embed()[:, 0], stream.stock_features(), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_prompt_is_the_sum_of_components_weighted_by_cosines(tiny):
    stream, ids = Stream(tiny, "coda_prompt", **SMALL), [0, 7]
    for classes in stream.tasks[:2]:
        stream.source.grow(classes)
    for parameter in stream.learner.pools.parameters():
        parameter.normal_(std=3)
    for image, query, found in zip(
        stream.batch(ids).images, stream.stock_features(ids), stream.embed(ids), strict=True
    ):
        prefixes = {}
        for block, pool in enumerate(stream.learner.pools):
            rows = zip(pool.attention(), pool.keys(), pool.components(), strict=True)
            prompt = sum((query * a) @ k / (query * a).norm() / k.norm() * p for a, k, p in rows).view(4, -1)
            prefixes[block] = prompt[:2], prompt[2:]
        assert_close(found[0], prefixed_features(stream.learner.backbone.model, image, prefixes), atol=1e-4, rtol=1e-4)


def matrix_of(rows):
    matrix = OrthogonalRows(len(rows[0]))
    matrix.parts.append(torch.nn.Parameter(torch.tensor(rows)))
    return matrix


def test_gram_schmidt_projects_the_original_draw_on_every_earlier_row():
    matrix = matrix_of([[2.0, 0, 0, 0, 0], [1.0, 1, 0, 0, 0]])  # bent, as by training
    torch.manual_seed(0)
    rows = list(matrix().detach())
    for v in torch.randn(2, 5):
        rows.append(v - sum(v @ u / (u @ u) * u for u in rows))
    torch.manual_seed(0)
    matrix.grow(2)
    assert_close(matrix(), torch.cat([torch.stack(rows[:2]), F.normalize(torch.stack(rows[2:]))]))


def test_more_rows_than_dimensions_are_still_unit_vectors():
    matrix = OrthogonalRows(3)
    matrix.grow(5)
    assert_close(matrix().norm(dim=1), torch.ones(5))


def test_the_penalty_by_hand():
    assert matrix_of([[2.0, 0], [1.0, 1]]).penalty() == (9 + 4 + 4 + 1) / 4  # X Xᵀ − I = [[3, 2], [2, 1]]


def test_the_penalty_keeps_the_rows_nearer_to_orthonormal(tiny):
    def penalty(weight):
        stream = Stream(tiny, "coda_prompt", prompt_param=[7, 4, weight], batch_size=3).learn()
        return sum(matrix.penalty() for matrix in stream.learner.matrices)

    assert penalty(100.0) < penalty(0.0) / 2


def test_the_schedule_lags_one_epoch_and_ignores_min_lr():
    settings, _ = make_settings({"model_name": "coda_prompt", "min_lr": 5e-4})
    rates = settings.plan(20, 1e-3).rates
    assert rates[:3] == pytest.approx([1e-3, 1e-3, 1e-3 * math.cos(99 * math.pi / 3800)])
    assert rates[-1] == pytest.approx(9.7e-5, abs=1e-6)
    assert settings.plan(1, 1e-3).rates == [1e-3]


@pytest.mark.parametrize(
    ("dataset", "min_area", "resized", "interpolation"),
    [
        ("cifar224", 0.08, 224, "bilinear"),
        ("cifar100", 0.08, 224, "bilinear"),
        ("imagenetr", 0.08, 256, "bilinear"),
        ("cub", 0.05, 256, "bicubic"),
    ],
)
def test_the_transforms_depend_on_the_data_set(run, dataset, min_area, resized, interpolation):
    settings, _ = make_settings({"model_name": "coda_prompt", "dataset": dataset})
    found = make_preprocessing(make_learner(settings, run.stream.learner.backbone, n_tasks=10, seed=0))
    assert (found.min_area, int(224 / found.crop_fraction), found.interpolation) == (min_area, resized, interpolation)


def test_a_pool_smaller_than_the_number_of_tasks_is_refused(tiny):
    with pytest.raises(UserError, match="prompt_param: 2 components are too few for 3 tasks"):
        Stream(tiny, "coda_prompt", prompt_param=[2, 8, 0.0])


def test_past_the_planned_tasks_the_pool_grows_by_the_same_share(tiny):
    roomy = Stream(tiny, "coda_prompt", **SMALL).learn(3)
    with patch("hcsoinn.models.engine.trial.split_classes", return_value=roomy.tasks[:1]):
        full = Stream(tiny, "coda_prompt", prompt_param=[2, 4, 0.0])
    full.task_data = roomy.task_data
    assert (full.learn(3).learner.n_tasks, len(full.learner.pools[0].keys())) == (1, 6)
    assert_close(full.learned(), roomy.learned(), atol=0, rtol=0)


def test_a_restored_learner_goes_on_identically(tiny):
    assert_restores(tiny, "coda_prompt", **SMALL)
