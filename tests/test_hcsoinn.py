"""The classifier as its users meet it."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from hcsoinn import HCSOINN
from hcsoinn.utils.topology import manifold, scoring
from hcsoinn.utils.topology.sphere import unit
from tests import oracle
from tests.test_topology import multimodal

REFINEMENTS = ["guarded", "published", "printed", "none"]
CANNOT_MEET = {"check_estimators_dtypes": "casting its data to integers makes a row of zeros, which has no cosine"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]

X = np.concatenate([multimodal(seed, 70) for seed in range(3)]).astype(np.float32)
y = np.arange(3).repeat(70)


@pytest.fixture
def head():
    return HCSOINN().fit(X, y)


def with_row(row, value):
    spoilt = X.copy()
    spoilt[row] = value
    return spoilt


@parametrize_with_checks([HCSOINN()], expected_failed_checks=lambda _: CANNOT_MEET)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_importing_it_leaves_timm_alone():
    code = "import sys; from hcsoinn import HCSOINN, STAR; assert 'timm' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1]).returncode == 0


# Scores


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_scores_are_equation_7(head, alpha):
    queries = multimodal(9, 10)
    classes = [oracle.build(X[y == label])[:2] for label in range(3)]
    expected = np.array([[oracle.score(x, mean, nodes, alpha) for mean, nodes in classes] for x in queries])
    to_mean, to_node = head.set_params(alpha=alpha).views(queries)
    np.testing.assert_allclose(head.class_scores(queries), expected, atol=1e-6)
    np.testing.assert_allclose(alpha * to_mean + (1 - alpha) * to_node, expected, atol=1e-6)
    assert head.predict(queries).tolist() == expected.argmax(axis=1).tolist()


def test_nodes_tell_apart_what_means_cannot():
    angles = np.array([0.0, 2.0, 0.9, 1.1]).repeat(30) + np.random.default_rng(0).normal(0, 0.01, 120)
    features, labels = np.c_[np.cos(angles), np.sin(angles)], np.arange(2).repeat(60)
    assert HCSOINN().fit(features, labels).score(features, labels) == 1
    assert HCSOINN(alpha=1).fit(features, labels).score(features, labels) < 0.8


@pytest.mark.parametrize(("n_classes", "shape"), [(1, (210, 1)), (2, (210,)), (3, (210, 3))])
def test_shapes_with_few_classes(n_classes, shape):
    head = HCSOINN().fit(X[y < n_classes], y[y < n_classes])
    assert head.decision_function(X).shape == shape
    assert [part.shape for part in (head.class_scores(X), *head.views(X))] == [(210, n_classes)] * 3


def test_scores_depend_on_neither_batch_nor_chunk_nor_scale(head, monkeypatch):
    whole = head.class_scores(X)
    np.testing.assert_allclose(np.concatenate([head.class_scores(x[None]) for x in X[:20]]), whole[:20], atol=1e-6)
    np.testing.assert_allclose(head.class_scores(1000 * X), whole, atol=1e-6)
    monkeypatch.setattr(scoring, "CHUNK", 1000)
    np.testing.assert_allclose(head.class_scores(X), whole, atol=1e-6)
    with pytest.raises(ValueError, match="Row 200 "):
        head.predict(with_row(200, 0))


@pytest.mark.filterwarnings("error")
def test_any_memory_layout_is_scored(head):
    frozen = X.copy()
    frozen.flags.writeable = False
    for queries in (frozen, np.asfortranarray(X), X[::-1], X[:1][::-1], X.tolist()):
        np.testing.assert_allclose(head.class_scores(queries), head.class_scores(np.array(queries)), atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tensors_are_scored_where_they_are(device, dtype):
    features = torch.tensor(100 * X).to(device, dtype).requires_grad_()  # squares overflow float16
    same = features.detach().double().cpu().numpy()
    head, reference = HCSOINN().fit(features, torch.tensor(y, device=device)), HCSOINN().fit(same, y)
    with torch.autocast(device):
        scores = head.class_scores(features)
    assert (scores.device, scores.requires_grad) == (features.device, False)
    assert scores.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    np.testing.assert_allclose(scores.cpu(), reference.class_scores(same), atol=1e-5)
    np.testing.assert_array_equal(head.predict(features), reference.predict(same))


# State


def test_state_is_grouped_by_class(head):
    owners = np.arange(3).repeat(head.n_nodes_)
    assert head.n_clusters_.tolist() == [60, 60, 60]
    assert head.nodes_.shape == head.raw_nodes_.shape == (len(owners), 16)
    np.testing.assert_allclose(np.linalg.norm(head.nodes_, axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal(head.nodes_[owners == 1], head.manifold(1).nodes)
    np.testing.assert_array_equal(owners[head.edges_[:, 0]], owners[head.edges_[:, 1]])
    assert set(head.edges_.flat) == set(range(len(owners)))


def test_classes_may_arrive_in_any_order(head):
    other = HCSOINN()
    for label in (2, 0, 1):
        assert label in other.partial_fit(X[y == label], y[y == label]).predict(X)
    np.testing.assert_array_equal(other.class_scores(X), head.class_scores(X))


def test_a_new_class_copies_no_other(head):
    before = head.manifold(0)
    assert head.partial_fit(X[:5], [7] * 5).manifold(0) is before


def test_fit_forgets(head):
    assert head.fit(X[:, :4], y + 10).classes_.tolist() == [10, 11, 12]
    assert head.means_.shape == (3, 4)


@pytest.mark.parametrize("refinement", REFINEMENTS)
def test_the_callers_features_are_neither_changed_nor_kept(refinement):
    features = X[:20].copy()
    head = HCSOINN(refinement=refinement).fit(features, y[:20])
    np.testing.assert_array_equal(features, X[:20])
    assert not any(np.shares_memory(features, array) for array in vars(head.manifold(0)).values())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda head: pickle.loads(pickle.dumps(head))])
def test_copies_are_equal_and_independent(head, clone):
    size = len(pickle.dumps(head))
    scores = head.class_scores(X)
    twin = clone(head)
    np.testing.assert_array_equal(twin.class_scores(X), scores)
    twin.partial_fit(-X, y)
    np.testing.assert_array_equal(head.class_scores(X), scores)
    assert len(pickle.dumps(head)) == size


def test_move_shifts_one_class(head):
    before, shifts = copy.deepcopy(head), np.random.default_rng(0).normal(size=(head.n_nodes_[1], 16))
    head.predict(X)
    moved = head.move({1: torch.tensor(shifts)}).manifold(1)
    np.testing.assert_allclose(moved.raw_nodes, before.manifold(1).raw_nodes + shifts, atol=1e-5)
    np.testing.assert_allclose(moved.nodes, unit(moved.raw_nodes), atol=1e-6)
    np.testing.assert_allclose(moved.mean, before.means_[1] + shifts.mean(axis=0), atol=1e-6)
    assert (head.class_scores(X) != before.class_scores(X)).any(axis=0).tolist() == [False, True, False]


# Classes in pieces, and odd classes


def whole_and_in_pieces(seed, shuffled, refinement):
    """Five modes, and their class learned in one call and in ten."""
    rng = np.random.default_rng(seed)
    modes = rng.normal(size=(5, 32))
    features = modes.repeat(80, axis=0) + 0.3 * rng.normal(size=(400, 32))
    if shuffled:
        rng.shuffle(features)
    whole, pieces = HCSOINN(refinement=refinement).fit(features, [0] * 400), HCSOINN(refinement=refinement)
    for piece in np.split(features, 10):
        pieces.partial_fit(piece, [0] * 40)
    return modes, whole, pieces


@pytest.mark.parametrize("refinement", ["guarded", "printed", "none"])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_class_in_pieces_has_the_exact_mean_and_every_mode(seed, shuffled, refinement):
    modes, whole, pieces = whole_and_in_pieces(seed, shuffled, refinement)
    np.testing.assert_allclose(pieces.means_, whole.means_, atol=1e-12)
    assert pieces.manifold(0).n_samples == 400
    assert pieces.views(modes)[1].min() > 0.9


@pytest.mark.parametrize("shuffled", [False, True])
def test_pruning_leaves_a_class_in_pieces_as_much_as_the_whole(shuffled):
    """The published pruning can drop a tight mode even from a class given whole, so the two are compared."""
    covered, n_nodes = np.zeros((2, 20, 5), dtype=bool), np.zeros((2, 20))
    for seed in range(20):
        modes, *heads = whole_and_in_pieces(seed, shuffled, "published")
        covered[:, seed] = [head.views(modes)[1][:, 0] > 0.9 for head in heads]
        n_nodes[:, seed] = [head.n_nodes_[0] for head in heads]
    assert covered[1][covered[0]].mean() > 0.9
    assert n_nodes[1].mean() == pytest.approx(n_nodes[0].mean(), rel=0.2)


def test_pieces_within_k_init_give_the_whole():
    whole = HCSOINN().fit(X[:50], y[:50])
    pieces = HCSOINN()
    for row in range(50):
        pieces.partial_fit(X[row : row + 1], y[:1])
    np.testing.assert_allclose(pieces.nodes_, whole.nodes_, atol=1e-6)
    np.testing.assert_array_equal(pieces.edges_, whole.edges_)


def test_a_late_sample_does_not_outweigh_a_cluster():
    head = HCSOINN(k_init=1).fit([[1.0, 0.0]] * 99, [0] * 99).partial_fit([[0.0, 1.0]], [0])
    np.testing.assert_allclose(head.raw_nodes_, [[0.99, 0.01]], atol=1e-6)


@pytest.mark.parametrize("refinement", REFINEMENTS)
@pytest.mark.parametrize("n", [1, 2, 30, 100])
def test_a_class_of_identical_samples(n, refinement):
    head = HCSOINN(refinement=refinement).fit(X[[0] * n], [0] * n).partial_fit(X[[0] * n], [0] * n)
    np.testing.assert_allclose(head.nodes_ @ unit(X[:1]).T, 1, atol=1e-6)
    np.testing.assert_allclose(head.class_scores(X[:1]), 1, atol=1e-6)


@pytest.mark.parametrize(("k_init", "local"), [(60, 1), (1, 0)])
def test_a_zero_mean_has_cosine_zero(k_init, local):
    head = HCSOINN(k_init=k_init).fit([[1.0, 0.0], [-1.0, 0.0]], [0, 0])
    np.testing.assert_allclose(np.ravel(head.views([[1.0, 0.0]])), [0, local], atol=1e-6)


# Labels


@pytest.mark.parametrize("names", [["7", "007", "a longer name"], [3, -1, 500], [10.0, 3.0, 500.0]], ids=str)
def test_any_labels(head, names):
    labels, named = np.array(names)[y], HCSOINN()
    for name in names:
        named.partial_fit(X[labels == name], [name] * 70)
    assert named.classes_.tolist() == sorted(names)
    np.testing.assert_allclose(named.class_scores(X), head.class_scores(X)[:, np.argsort(names)], atol=1e-6)
    np.testing.assert_array_equal(named.predict(X), np.array(names)[head.predict(X)])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_integer_labels_are_int64(dtype):
    head = HCSOINN().fit(X, y.astype(dtype))
    assert head.predict(X).dtype == HCSOINN().restore(head.state()).predict(X).dtype == np.int64


@pytest.mark.filterwarnings("error")
def test_one_sample_a_class():
    assert HCSOINN().fit(X, np.arange(210)).predict(X).tolist() == list(range(210))


def test_announced_classes_get_a_column_once_they_have_samples():
    assert HCSOINN().partial_fit(X, y, classes=torch.arange(10)).classes_.tolist() == [0, 1, 2]


# Refusals

REFUSALS = {
    "NaN": (lambda head: head.partial_fit(with_row(205, np.nan), y), "Row 205 .* NaN"),
    "infinity": (lambda head: head.partial_fit(with_row((7, 1), -np.inf), y), "Row 7 .* infinity"),
    "overflow": (lambda head: head.partial_fit(np.full((1, 16), 1e100), [0]), "Row 0 .* longer than"),
    "zero row": (lambda head: head.partial_fit(with_row(9, 0), y), "Row 9 .* zero"),
    "NaN query": (lambda head: head.predict(torch.tensor(with_row(3, np.nan))), "Row 3 .* NaN"),
    "zero query": (lambda head: head.predict(with_row(3, 0)), "Row 3 .* zero"),
    "query width": (lambda head: head.predict(X[:, :5]), "5 features.* 16 features"),
    "tensor width": (lambda head: head.views(torch.ones(2, 5)), "5 features.* 16 features"),
    "flat tensor": (lambda head: head.predict(torch.ones(16)), r"shape \[n, width\]"),
    "class width": (lambda head: head.partial_fit(X[:, :5], y + 3), "5 features.* 16 features"),
    "refit": (lambda head: head.fit(X[:, :5], y[:-1]), "210 rows .* 209 labels"),
    "mixed labels": (lambda head: head.partial_fit(X, y.astype(str)), "strings and numbers"),
    "continuous labels": (lambda head: head.partial_fit(X, y + 0.5), "Unknown label type"),
    "unannounced": (lambda head: head.partial_fit(X, y, classes=[0, 1]), r"\[2\] are not in"),
    "move a stranger": (lambda head: head.move({0: head.manifold(0).nodes, 9: X}), "class 9"),
    "move shape": (lambda head: head.move({0: X[0]}), "one shift a node"),
    "move by NaN": (lambda head: head.move({0: head.manifold(0).nodes * np.nan}), "NaN"),
}


@pytest.mark.parametrize(("call", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_call_changes_nothing(head, call, message):
    before = pickle.dumps(head)
    with pytest.raises(ValueError, match=message):
        call(head)
    assert pickle.dumps(head) == before


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_failure_while_building_raises_and_changes_nothing(head, method, monkeypatch):
    def fail_on_the_last_class(features, *args):
        if len(features) < 70:
            raise MemoryError
        return cluster(features, *args)

    before, cluster = pickle.dumps(head), manifold.cluster
    monkeypatch.setattr(manifold, "cluster", fail_on_the_last_class)
    with pytest.raises(MemoryError):
        getattr(head, method)(X[:-1], y[:-1])
    assert pickle.dumps(head) == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("linkage", "avrage"),
        ("linkage", "ward"),
        ("alpha", 5),
        ("alpha", np.nan),
        ("k_init", 0),
        ("k_init", 2.5),
        ("age_max", 0),
        ("passes", 0),
        ("prune_degree", -1),
        ("refinement", "soinn"),
    ],
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        HCSOINN(**{name: value}).fit(X, y)


def test_a_bad_alpha_is_refused_after_fitting_too(head):
    with pytest.raises(ValueError, match="alpha"):
        head.set_params(alpha=5).predict(X)


@pytest.mark.parametrize("method", ["predict", "decision_function", "class_scores", "views"])
def test_scoring_needs_a_successful_fit(method):
    head = HCSOINN()
    with pytest.raises(ValueError, match="zero"):
        head.partial_fit(with_row(0, 0), y)
    with pytest.raises(NotFittedError):
        getattr(head, method)(X)


@pytest.mark.parametrize("refinement", ["published", "none"])
def test_it_keeps_no_view_of_the_callers_features(refinement):
    X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    state = vars(HCSOINN(refinement=refinement).fit(X, [0, 0, 0, 0, 0, 1]))["manifolds_"]
    assert not any(np.shares_memory(X, array) for each in state.values() for array in vars(each).values())
