"""HC-SOINN-W on frozen features: its covariance, its scores and its state."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from hcsoinn import HCSOINN
from hcsoinn.utils.storage.state import count_bytes
from hcsoinn.utils.topology import metric, scoring
from tests.helpers import needs_cuda
from tests.test_hcsoinn import CANNOT_MEET


def blobs(sizes, width=12, seed=0):
    """Classes that differ a little in every direction, under shared noise that is large in a few."""
    rng = np.random.default_rng(seed)
    labels = np.arange(len(sizes)).repeat(sizes)
    mixing = np.geomspace(8, 0.2, width)[:, None] * np.linalg.qr(rng.normal(size=(width, width)))[0]
    return 3 + rng.normal(size=(len(sizes), width))[labels] + rng.normal(size=(len(labels), width)) @ mixing, labels


def plain_views(head, X, y, queries):
    """W1 to W6 of docs/whitening.md for every class, with an explicit covariance for each."""
    width, n_classes, counts = X.shape[1], len(set(y)), np.bincount(y)
    freedom = len(X) - n_classes
    pooled = sum(np.cov(X[y == c].T, bias=True) * (y == c).sum() for c in set(y)) / freedom
    values, vectors = np.linalg.eigh(pooled)
    matrix = vectors / np.sqrt(values + (0.1 + width / freedom) * values.mean())
    raw_means = np.array([X[y == c].mean(0) for c in range(n_classes)])

    def w(x):
        return (x - raw_means.mean(0)) @ matrix

    means = w(raw_means)
    learned = np.square(w(X) - means[y]).sum() / freedom
    v = learned / (1 - learned / freedom)
    e = np.square(np.eye(n_classes) - 1 / n_classes) @ (1 / counts)  # the variance of a centred mean
    t = max(0, np.mean(np.square(means).sum(1) - v * e))
    h = np.sqrt((t + v) / n_classes)
    lengths = np.sqrt(np.square(means).sum(1) * t / (t + v * e) + h**2)
    R, r = np.sqrt(t + v + h**2), lengths.mean()
    views = np.zeros((3, len(queries), n_classes))
    for c in range(n_classes):
        own, h_c = head.manifold(c), h + v * (1 / counts[c] - np.mean(1 / counts)) / (n_classes * h)
        k = min(1, (t + h**2) / (3 * R * np.sqrt(min(1, v) * e[c])))
        u, r_c = k * np.r_[means[c], h_c] / lengths[c], (r + lengths[c]) / 2
        f = k * np.linalg.norm(np.r_[means[c], h]) / lengths[c]
        covariance = np.eye(width + 1)
        spread = np.cov(w(own.centres).T, fweights=own.sizes, bias=True) * own.n_samples
        covariance[:width, :width] += spread / (width + 3 * own.n_samples)
        for i, point in enumerate(w(queries)):
            q = np.r_[point, h] / np.linalg.norm(np.r_[point, h])
            gap = R * q - r_c * u
            spread_gain = (gap @ gap - gap @ np.linalg.solve(covariance, gap) - np.linalg.slogdet(covariance)[1]) / 2
            gain = (r_c - r) * R * (q @ u) - (r_c**2 - r**2) / 2 + spread_gain
            nearest = max(f * q @ np.r_[node, h_c] / np.linalg.norm(np.r_[node, h]) for node in w(own.raw_nodes))
            trust = counts[c] / (counts[c] + len(own.sizes))
            views[:, i, c] = q @ u, trust * nearest + (1 - trust) * q @ u, gain / max(1, R * r)
    return views


@parametrize_with_checks([HCSOINN(whiten=True)], expected_failed_checks=lambda _: CANNOT_MEET)
def test_it_is_a_scikit_learn_classifier(estimator, check):
    check(estimator)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_scores_follow_the_formulas(device, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK", 1500)
    X, y = blobs([90, 7, 1, 30])  # more clusters than dimensions, fewer, and one
    head, queries = HCSOINN(whiten=True).fit(torch.tensor(X, device=device), y), X[::9] + 0.5
    to_mean, to_node, gain = plain_views(head, X, y, queries)
    for dtype in (torch.float32, torch.float64):
        scores = head.class_scores(torch.tensor(queries, dtype=dtype, device=device))
        assert (scores.dtype, scores.device.type) == (dtype, device)
        assert_allclose(scores.cpu(), 0.85 * (to_mean + gain) + 0.15 * to_node, atol=2e-5)
    assert_allclose(head.set_params(alpha=0.5).class_scores(queries), (to_mean + gain + to_node) / 2, atol=2e-5)
    assert_allclose(head.set_params(alpha=1).class_scores(queries), to_mean, atol=1e-9)


@pytest.mark.parametrize("alpha", [0.5, 0.85, 0.95])
def test_only_the_shortlist_is_scored_in_full_and_the_rest_stay_below_it(alpha):
    X, y = blobs([25, 6, 1] * 8)
    head, queries = HCSOINN(whiten=True, alpha=alpha).fit(X, y), X[::11] + 0.5
    to_mean, to_node, gain = plain_views(head, X, y, queries)
    weight = min(alpha, 0.85) / (1 - min(alpha, 0.85))
    in_full = alpha * to_mean + (1 - alpha) * (to_node + weight * gain)
    for scores, full, by_mean in zip(head.class_scores(queries), in_full, to_mean, strict=True):
        listed, rest = np.split(np.argsort(-by_mean), [16])
        assert_allclose(scores[listed], full[listed], atol=2e-5)
        assert scores[rest].max() < scores[listed].min()
        drop = by_mean[rest] - scores[rest]
        assert np.ptp(drop) < 1e-9 < drop[0] + 2e-9
    alone = np.concatenate([head.class_scores(query[None]) for query in queries])
    assert_allclose(alone, head.class_scores(queries), atol=1e-12)


@pytest.mark.parametrize("width", [8, 200])
@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize("kind", ["one class", "two classes", "equal means"])
def test_a_class_scores_its_own_samples_above_strangers(kind, size, width):
    rng = np.random.default_rng(0)
    centre, other = 3 * rng.normal(size=(2, width))
    noise = rng.normal(size=(size, width))
    second = {"one class": [], "two classes": other + noise, "equal means": centre + 2 * noise.mean(0) - noise}[kind]
    X = np.array([*(centre + noise), *second])
    head = HCSOINN(whiten=True).fit(X, np.arange(len(X)) // size)
    own = head.class_scores(centre + rng.normal(size=(50, width)))[:, 0]
    for distance in (5, 1000):
        strangers = head.class_scores(centre + distance * rng.normal(size=(50, width)))[:, 0]
        assert roc_auc_score(np.arange(100) < 50, np.r_[own, strangers]) > 0.95


@pytest.mark.parametrize("n_classes", [2, 6, 30])
def test_a_class_of_one_sample_is_found_about_as_often_as_the_others(n_classes):
    found = []
    for seed in range(60 // n_classes):
        rng = np.random.default_rng(seed)
        means, is_small = 0.5 * rng.normal(size=(n_classes, 200)), np.arange(n_classes) % 2 == 0
        y, y_test = np.arange(n_classes).repeat(np.where(is_small, 1, 30)), np.arange(n_classes).repeat(20)
        head = HCSOINN(whiten=True).fit(means[y] + rng.normal(size=(len(y), 200)), y)
        right = head.predict(means[y_test] + rng.normal(size=(len(y_test), 200))) == y_test
        found.append([right[is_small[y_test]].mean(), right[~is_small[y_test]].mean()])
    assert np.mean(found, axis=0).min() > 0.75


@pytest.mark.parametrize("seed", range(8))
def test_the_covariance_is_the_same_after_any_split_into_calls(seed, monkeypatch):
    monkeypatch.setattr(metric, "BLOCK", 16)
    rng, (X, y) = np.random.default_rng(seed), blobs([40, 25, 3, 1], seed=seed)
    X += 1e4  # a sum of squares about zero would lose eight digits
    head = HCSOINN(whiten=True)
    for rows in np.split(rng.permutation(len(X)), np.unique(rng.integers(1, len(X), size=3 * seed))):
        head.partial_fit(X[rows], y[rows])
    expected = sum(np.outer(gap, gap) for gap in X - np.array([X[y == c].mean(0) for c in y]))
    assert_allclose(head.scatter_, expected, atol=1e-7)


def test_it_has_the_means_and_nodes_of_the_papers_head():
    X, y = blobs([90, 20])
    paper, ours = HCSOINN().fit(X, y), HCSOINN(whiten=True).fit(X, y)
    for name in ("means_", "raw_nodes_", "edges_", "n_clusters_"):
        assert_array_equal(getattr(ours, name), getattr(paper, name))
    assert_array_equal(HCSOINN(whiten=True).partial_fit_after(paper, X, y).class_scores(X), ours.class_scores(X))


def test_shared_noise_no_longer_hides_the_classes():
    X, y = blobs([200] * 6)
    paper, ours = (HCSOINN(whiten=whiten).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) for whiten in (False, True))
    assert ours > max(0.9, paper + 0.2)


def test_classes_with_one_mean_are_told_apart_by_their_modes():
    rng, y = np.random.default_rng(0), np.arange(400) % 4
    X = 5 + 4 * np.eye(10)[y] * rng.choice([-1, 1], size=(400, 1)) + 0.5 * rng.normal(size=(400, 10))
    head = HCSOINN(whiten=True).fit(X[:200], y[:200])
    assert head.score(X[200:], y[200:]) > 0.95
    assert head.set_params(alpha=1).score(X[200:], y[200:]) < 0.6


@pytest.mark.parametrize(
    ("X", "y"),
    [
        pytest.param(*blobs([1, 1, 1]), id="one sample a class"),
        pytest.param(*blobs([1]), id="one sample"),
        pytest.param(*blobs([9]), id="one class"),
        pytest.param(*blobs([2, 3], width=200), id="more dimensions than samples"),
        pytest.param(np.ones((6, 4)), np.arange(6) % 2, id="constant features"),
        pytest.param(np.eye(2).repeat(3, 0), np.arange(2).repeat(3), id="constant classes"),
        pytest.param(np.eye(3)[[0, 0, 0, 1, 1, 1]] / 10, np.arange(2).repeat(3), id="a scatter of rounding errors"),
        pytest.param(np.c_[blobs([9, 9])[0], np.zeros(18)], np.arange(18) // 9, id="a dead dimension"),
        pytest.param(
            np.eye(9)[:2].repeat(40, 0) + 2**-11 + 1e-9 * blobs([80], 9)[0], np.arange(80) // 40, id="near copies"
        ),
    ],
)
def test_degenerate_features_give_finite_scores(X, y):
    head = HCSOINN(whiten=True).fit(X, y)
    for _ in range(2):
        for dtype in (np.float32, np.float64):
            assert np.isfinite(head.class_scores(np.r_[X, X + 1, head.means_.mean(0)[None]].astype(dtype))).all()
        assert X.std() == 0 or head.score(X, y) == 1
        head.transport(X, 2 * X + 1)
        X = 2 * X + 1


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_scores_do_not_depend_on_the_unit_of_the_features(scale):
    X, y = blobs([20, 20, 20])
    scaled = (scale * X).astype(np.float32)
    expected = HCSOINN(whiten=True).fit(X, y).class_scores(X)
    assert_allclose(HCSOINN(whiten=True).fit(scaled, y).class_scores(scaled), expected, atol=2e-3)


def test_a_callers_autocast_changes_nothing():
    X, y = map(torch.tensor, blobs([20, 20, 20]))
    with torch.autocast("cpu", torch.bfloat16):
        scores = HCSOINN(whiten=True).fit(X, y).class_scores(X.float())
    assert torch.equal(scores, HCSOINN(whiten=True).fit(X, y).class_scores(X.float()))


def test_a_restored_head_is_the_same_and_takes_fewer_bytes():
    X, y = blobs([150] * 4, width=40)
    head = HCSOINN(whiten=True).fit(X[::2], y[::2]).transport(X, 1.1 * X + np.sin(X))
    copy = HCSOINN(whiten=True).restore(head.state())
    assert count_bytes(head.state()) < 0.75 * count_bytes(HCSOINN().fit(X[::2], y[::2]).state())
    for _ in range(2):
        assert_array_equal(copy.class_scores(X), head.class_scores(X))
        for each in (head, copy):
            each.partial_fit(X[1::2], y[1::2] + 1).transport(X, X + np.cos(X))


def test_refusals_leave_the_head_as_it_was():
    X, y = blobs([9, 9])
    head = HCSOINN(whiten=True).fit(X, y)
    scores = head.class_scores(X)
    with pytest.raises(ValueError, match="NaN"):
        head.partial_fit(np.r_[X, X[:1] * np.nan], [*y, 0])
    with pytest.raises(ValueError, match="width up to 8192, got 8193"):
        head.fit(np.ones((2, 8193)), [0, 1])
    with pytest.raises(ValueError, match="whiten=False"):
        head.restore(HCSOINN().fit(X, y).state())
    with pytest.raises(ValueError, match="changed after fitting"):
        head.set_params(whiten=False).partial_fit(X, y)
    assert_array_equal(head.set_params(whiten=True).class_scores(X), scores)
    assert_array_equal(head.scatter_, HCSOINN(whiten=True).fit(X, y).scatter_)
