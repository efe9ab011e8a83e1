"""Following a drift without stored images, alone and as the heads of a run."""

import shlex

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from hcsoinn import HCSOINN, STAR
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.utils import hcsoinn
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.herding import herd
from hcsoinn.utils.topology.transport import RIDGES, cross_validate
from tests.helpers import ROOT, Stream
from tests.test_whitening import blobs

X, y = blobs([40] * 8)
OLD, NEW = y < 3, y >= 3


def affine(seed):
    rng = np.random.default_rng(seed)
    matrix, shift = np.eye(12) + 0.3 * rng.normal(size=(12, 12)), rng.normal(size=12)
    return lambda points: points @ matrix + shift


@pytest.fixture
def head():
    return HCSOINN(whiten=True).fit(X[OLD], y[OLD])


@pytest.mark.parametrize("ridge", [1e-12, None])
@pytest.mark.parametrize("seed", range(3))
def test_an_affine_change_is_followed_exactly(head, seed, ridge):
    change, nodes = affine(seed), head.raw_nodes_
    head.transport(X[NEW], change(X[NEW]), ridge=ridge)
    fresh = HCSOINN(whiten=True).fit(change(X[OLD]), y[OLD])
    assert_allclose(head.means_, fresh.means_, atol=1e-4)
    assert_allclose(head.scatter_, fresh.scatter_, atol=1e-6 * fresh.scatter_.max())
    assert_allclose(head.raw_nodes_, change(nodes), atol=1e-4)
    assert_allclose(head.manifold(0).centres, change(X[y == 0]), atol=0.05)  # at half precision


def test_as_few_samples_as_can_show_an_affine_change_are_enough(head):
    head.transport(X[-13:], affine(0)(X[-13:]), ridge=1e-14)
    fresh = HCSOINN(whiten=True).fit(affine(0)(X[OLD]), y[OLD])
    assert_allclose(head.means_, fresh.means_, atol=1e-6)
    assert_allclose(head.scatter_, fresh.scatter_, atol=1e-4)


def ridge_regression(positions, moves, ridge):
    return Ridge(ridge * len(positions) * positions.var(0).mean()).fit(positions, moves)


def test_the_map_is_a_ridge_regression_on_whitened_features(head):
    values, vectors = np.linalg.eigh(head.scatter_)
    matrix, means = vectors / np.sqrt(values + (0.1 + 12 / 117) * values.mean()), head.means_
    fitted = ridge_regression(X[NEW] @ matrix, np.sin(X[NEW] / 3), 0.5)
    head.transport(X[NEW], X[NEW] + np.sin(X[NEW] / 3), ridge=0.5)
    assert_allclose(head.means_, means + fitted.predict(means @ matrix))


def test_cross_validation_leaves_out_whole_classes():
    before, labels = X[::5], y[::5]
    moves = np.sin(before / 6)

    def missed(ridge):
        parts = []
        for held in (labels % 5 == fold for fold in range(5)):
            parts.append(moves[held] - ridge_regression(before[~held], moves[~held], ridge).predict(before[held]))
        return np.concatenate(parts)

    best = min(RIDGES, key=lambda ridge: np.square(missed(ridge)).sum())
    ridge, residual_cov = cross_validate(before, moves, np.eye(12), [np.flatnonzero(labels == c) for c in range(8)])
    assert RIDGES[0] < best < RIDGES[-1]
    assert ridge == best
    assert_allclose(residual_cov, missed(ridge).T @ missed(ridge) / len(before))


def test_a_drift_that_cannot_be_predicted_widens_the_covariance(head):
    noise, scatter = np.random.default_rng(0).normal(size=(200, 1)) * 3 * np.eye(12)[0], head.scatter_
    added = head.transport(X[NEW], X[NEW] + noise, y[NEW]).scatter_ - scatter
    assert_allclose(added / 117, np.diag(9 * np.eye(12)[0]), atol=1)


@pytest.mark.parametrize(("own", "noise", "allowed"), [(2, 0.1, 0.15), (0, 2, 0.5)])
def test_anchors_move_their_class_as_far_as_they_agree(head, own, noise, allowed):
    rng, rows = np.random.default_rng(0), NEW | (np.arange(len(y)) % 40 < 3)
    shifts = own * rng.normal(size=(8, 12)) * (np.arange(8) < 3)[:, None]
    expected = head.means_ + shifts[:3]
    head.transport(X[rows], (X + shifts[y] + noise * rng.normal(size=X.shape))[rows], y[rows])
    assert (head.means_ - expected).std() < allowed  # the anchors' plain mean is off by noise / √3


def test_with_no_drift_nothing_changes(head):
    state = head.state()
    for name, array in head.transport(X, X, y).state().items():
        assert_array_equal(array, state[name])


@pytest.mark.parametrize("before", [X[-1:], X[-1:].repeat(7, 0), X[-3:]], ids=["one", "copies", "three"])
def test_few_samples_show_a_plain_shift(head, before):
    means, scatter = head.means_, head.scatter_
    head.transport(torch.tensor(before), torch.tensor(before + 2))
    assert_allclose(head.means_, means + 2)
    assert_allclose(head.scatter_, scatter)


def test_the_papers_head_is_carried_too():
    head = HCSOINN().fit(X[OLD], y[OLD])
    expected = affine(0)(head.raw_nodes_)
    head.transport(X[NEW], affine(0)(X[NEW]))
    assert_allclose(head.nodes_, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5)


def test_star_carries_the_covariance_of_a_whitened_head(head):
    STAR(head).select(X[OLD], y[OLD], X[OLD]).align(lambda anchors: affine(0)(np.stack(anchors)))
    expected = HCSOINN(whiten=True).fit(affine(0)(X[OLD]), y[OLD]).scatter_
    assert_allclose(head.scatter_, expected, atol=1e-4 * expected.max())


def test_herding_keeps_the_running_mean_near_the_mean():
    points, chosen = X[y == 0], []
    for _ in range(6):
        free = [i for i in range(40) if i not in chosen]
        chosen.append(min(free, key=lambda i: np.linalg.norm(points[[*chosen, i]].mean(0) - points.mean(0))))
    assert herd(torch.tensor(points), torch.tensor(points.mean(0)), 6) == chosen
    assert sorted(herd(torch.tensor(points[:3]), torch.zeros(12).double(), 6)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((X, X[1:]), "`after` has"),
        ((X[:, 1:], X[:, 1:]), "11 features"),
        ((X, X * np.nan), "NaN"),
        ((X, X + 1, y[1:]), "319 labels"),
        ((X, X + 1, None, 0), "ridge must be positive"),
    ],
)
def test_bad_pairs_are_refused_and_change_nothing(head, arguments, cause):
    scores = head.class_scores(X)
    with pytest.raises(ValueError, match=cause):
        head.transport(*arguments)
    assert_array_equal(HCSOINN(whiten=True).restore(head.state()).class_scores(X), scores)


def test_there_is_nothing_to_carry_before_the_first_class():
    with pytest.raises(NotFittedError):
        HCSOINN(whiten=True).transport(X, X + 1)


@pytest.mark.parametrize("method", ["coda_hcsoinn", "cllora_hcsoinn", "ease_hcsoinn"])
def test_a_run_transports_by_the_tasks_images_and_the_anchors(tiny, method):
    stream = Stream(tiny, method, use_feature_alignment=True, star_anchors_per_class=2).learn()
    heads, labels, ids = stream.pipeline.heads, stream.data.train.labels, np.arange(30)
    anchors = np.concatenate(list(heads["HC-SOINN-W+STAR"].anchors.values()))
    assert labels[anchors].tolist() == [0, 0, 1, 1, 2, 2]

    before = Embedder(stream.learner, stream.train.loader)(ids, stream.learner.segments).mean(1)
    after = Embedder(stream.learn().learner, stream.train.loader)(ids, stream.learner.segments).mean(1)
    for name, pairs, stored in (("HC-SOINN-W", ids[18:], 0), ("HC-SOINN-W+STAR", np.r_[ids[18:], anchors], 10)):
        expected = HCSOINN(whiten=True).fit(before[:18], labels[:18])
        unmoved = expected.means_
        expected.transport(before[pairs], after[pairs], labels[pairs]).partial_fit(after[18:], labels[18:30])
        assert np.abs(expected.means_[:3] - unmoved).max() > 1e-4
        assert_allclose(heads[name].classifier.means_, expected.means_, atol=2e-5)
        assert heads[name].facts()["stored_images"] == stored


@pytest.mark.parametrize("method", ["simplecil", "aper_adapter", "ease"])
def test_where_no_segment_changes_no_image_is_embedded_twice(tiny, method):
    stream, done = Stream(tiny, method, use_hc_soinn=True, use_feature_alignment=True, max_epochs=1), []
    compute = stream.train._compute
    stream.train._compute = lambda ids, parts: [done.extend((i, s) for i in ids for s in parts), compute(ids, parts)]
    stream.learn(3)
    assert len(done) == len(set(done)) >= 36


def test_the_heads_of_a_run_build_each_class_once(tiny, monkeypatch):
    built, grow = [], hcsoinn.grow
    monkeypatch.setattr(hcsoinn, "grow", lambda *args, **keys: [built.append(1), grow(*args, **keys)][1])
    stream = Stream(tiny, "simplecil_hcsoinn", use_feature_alignment=True).learn(3)
    assert sum(name.startswith("HC-SOINN") for name in stream.pipeline.heads) == 4
    assert len(built) == 6


@pytest.mark.parametrize(
    ("switch", "names"),
    [("use_paper_head", ["HC-SOINN-W", "HC-SOINN-W+STAR"]), ("use_whitening", ["HC-SOINN", "HC-SOINN+STAR"])],
)
def test_either_pair_of_heads_can_be_left_out(tiny, switch, names):
    assert list(Stream(tiny, "coda_hcsoinn", **{switch: False}).pipeline.heads) == ["FC", "NCM", *names]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"use_paper_head": False, "use_whitening": False}, "use_hc_soinn: it needs"),
        ({"use_paper_head": False, "use_hc_soinn_fc_fusion": True}, "needs use_paper_head"),
        ({"star_anchors_per_class": 0}, "star_anchors_per_class"),
        ({"rivals": ["KLDA"]}, "'RanPAC', 'SLDA' or 'FeCAM'"),
    ],
)
def test_keys_that_cannot_be_met_are_refused(keys, cause):
    with pytest.raises(UserError, match=cause):
        make_settings({"model_name": "coda_hcsoinn", **keys})


def test_the_keys_of_the_manual_reach_the_heads(tiny, cli):
    page = (ROOT / "docs" / "whitening.md").read_text(encoding="utf-8")
    (command,) = [
        shlex.split(line)[2:] for line in page.splitlines() if line.startswith("python main.py --config exps")
    ]
    command[1] = ROOT / command[1]
    status, output, _ = cli(*command, "--dry-run")
    assert status == 0
    assert '"RanPAC"' in output
    heads = Stream(tiny, "coda_hcsoinn", hcsoinn_w_alpha=0.3).pipeline.heads
    assert heads["HC-SOINN-W"].classifier.alpha == 0.3
    assert Stream(tiny, "coda_hcsoinn").settings.hcsoinn_w_alpha == hcsoinn.ALPHA
