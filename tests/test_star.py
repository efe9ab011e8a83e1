"""The aligner: which anchors it keeps, and how it moves the head."""

import copy
import pickle

import numpy as np
import pytest
import torch

from hcsoinn import HCSOINN, STAR
from hcsoinn.utils.star import match_in_order
from hcsoinn.utils.topology.sphere import unit
from tests import oracle
from tests.test_hcsoinn import DEVICES, X, y

IDS = np.arange(len(X))
SHIFT = np.linspace(-20, 20, 16, dtype=np.float32)


def tracked(lam=1.0, rows=IDS, **settings):
    """An aligner whose samples are row numbers of X."""
    return STAR(HCSOINN(**settings).fit(X[rows], y[rows]), lam).select(X[rows], y[rows], rows)


def test_nodes_in_order_take_the_nearest_free_sample():
    star, expected = tracked(), []
    for label in range(3):
        for node in star.head.manifold(label).raw_nodes:
            free = [row for row in IDS[y == label] if row not in expected]
            expected.append(max(free, key=lambda row, node=node: oracle.cosine(X[row], node)))
    assert star.anchors == expected


def test_a_taken_sample_is_shared_only_when_none_is_free():
    nodes = np.array([[1.0, 0.0], [1.0, 0.1], [1.0, 0.2], [0.0, 1.0]])
    assert match_in_order(nodes, np.array([[0.0, 9.0], [1.0, 0.0]])) == [1, 0, 1, 0]


def test_unchanged_features_move_nothing():
    star = tracked()
    before = copy.deepcopy(star.head)
    star.align(lambda ids: X[ids])
    for name in ("means_", "nodes_", "raw_nodes_", "edges_"):
        np.testing.assert_array_equal(getattr(star.head, name), getattr(before, name))


def test_a_shift_moves_nodes_and_means_by_that_shift_and_only_once():
    star = tracked()
    before = copy.deepcopy(star.head)
    for _ in range(2):
        star.align(lambda ids: X[ids] + SHIFT)
        np.testing.assert_allclose(star.head.means_, before.means_ + SHIFT, atol=1e-5)
        np.testing.assert_allclose(star.head.raw_nodes_, before.raw_nodes_ + SHIFT, atol=1e-5)
        np.testing.assert_allclose(star.head.nodes_, unit(before.raw_nodes_ + SHIFT), atol=1e-6)


def test_the_moving_average_by_hand():
    features = np.array([[4.0, 0.0], [0.0, 4.0]])
    head = HCSOINN(refinement="none").fit(features, [0, 0])
    star = STAR(head, lam=0.75).select(features, [0, 0], ["a", "b"])
    steps = [
        ({"a": [20, 0], "b": [0, 4]}, [[16, 0], [0, 4]], [8, 2]),  # δa = (12, 0)
        ({"a": [20, 4], "b": [0, 12]}, [[19, 3], [0, 10]], [9.5, 6.5]),  # δa = (3, 3), δb = (0, 6)
        ({"a": [20, 4], "b": [0, 12]}, [[19.75, 3.75], [0, 11.5]], [9.875, 7.625]),  # a quarter of each again
    ]
    for network, raw_nodes, mean in steps:
        star.align(lambda names, network=network: [network[name] for name in names])
        assert head.raw_nodes_.tolist() == raw_nodes
        assert head.means_.tolist() == [mean]


@pytest.mark.parametrize("seed", range(3))
def test_it_recovers_accuracy_after_a_rotation(seed):
    rotated = X @ np.linalg.qr(np.random.default_rng(seed).normal(size=(16, 16)))[0]
    star = tracked(lam=0.999)
    assert star.head.score(rotated, y) < 0.7
    assert star.align(lambda ids: rotated[ids]).head.score(rotated, y) > 0.95


def test_classes_that_arrive_out_of_order_follow_their_own_anchors():
    star = tracked(rows=IDS[y == 2])
    star.head.partial_fit(X[y < 2], y[y < 2])
    means = star.head.means_
    star.select(X[y < 2], y[y < 2], IDS[y < 2]).align(lambda ids: X[ids] + y[ids, None])
    np.testing.assert_allclose(star.head.means_, means + np.arange(3)[:, None], atol=1e-5)


def test_a_rebuilt_class_stays_aligned_and_rematches_its_anchors():
    old, new = IDS[IDS % 70 < 45], IDS[IDS % 70 >= 45]
    star = tracked(rows=old, k_init=30).align(lambda ids: X[ids] + SHIFT)
    head, earlier = star.head, set(star.anchors)
    head.partial_fit(X[new] + SHIFT, y[new])
    star.select(X[new] + SHIFT, y[new], new)

    np.testing.assert_allclose(head.means_, HCSOINN().fit(X, y).means_ + SHIFT, atol=1e-5)
    assert (head.nodes_ @ unit(X + SHIFT).T).max(axis=1).min() > 0.98
    anchors = set(star.anchors)
    assert len(anchors) == head.n_nodes_.sum()
    assert anchors & earlier and anchors - earlier and anchors - earlier <= set(new)

    raw_nodes = head.raw_nodes_
    star.align(lambda ids: X[ids])
    np.testing.assert_allclose(head.raw_nodes_, raw_nodes - SHIFT, atol=1e-5)


def test_an_anchor_that_is_chosen_again_keeps_its_drift():
    head = HCSOINN(refinement="none").fit([[4.0, 0.0]], [0])
    star = STAR(head, lam=0.5).select([[4.0, 0.0]], [0], ["old"]).align(lambda _: [[8.0, 0.0]])
    head.partial_fit([[0.0, 4.0]], [0])
    star.select([[0.0, 4.0]], [0], ["new"]).align(lambda _: [[8.0, 0.0], [0.0, 4.0]])
    assert star.anchors == ["old", "new"]
    assert head.raw_nodes_.tolist() == [[7, 0], [0, 4]]


def test_nodes_that_outnumber_the_candidates_share_them():
    head, few = HCSOINN().fit(X, y), IDS[::35]
    raw_nodes = head.raw_nodes_
    star = STAR(head, lam=1).select(X[few], y[few], few).align(lambda ids: X[ids] + SHIFT)
    assert sorted(star.anchors) == few.tolist()
    np.testing.assert_allclose(head.raw_nodes_, raw_nodes + SHIFT, atol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_anchors_are_embedded_in_bounded_batches_without_gradients(batch_size):
    star, batches = tracked(), []

    def embed(ids):
        assert isinstance(ids, list) and not torch.is_grad_enabled()
        batches.append(ids)
        return X[ids]

    star.align(embed, batch_size)
    assert [row for batch in batches for row in batch] == star.anchors
    assert max(map(len, batches)) == (batch_size or len(star.anchors))


@pytest.mark.parametrize("device", DEVICES)
def test_tensor_samples_are_copied_out_of_their_batch(device):
    images = torch.tensor(X, device=device)
    head = HCSOINN().fit(images, y)
    star, means = STAR(head, lam=1).select(images, torch.tensor(y), images), head.means_
    images.zero_()
    assert {anchor.untyped_storage().nbytes() for anchor in star.anchors} == {16 * 4}
    star.align(lambda anchors: torch.stack(anchors) + 1)
    np.testing.assert_allclose(head.means_, means + 1, atol=1e-5)


def test_arrays_inside_samples_are_copied_too():
    star = STAR(HCSOINN().fit(X, y)).select(X, y, [({"image": row}, "name") for row in X])
    assert not any(np.shares_memory(inputs["image"], X) for inputs, _ in star.anchors)


def test_there_is_nothing_to_align_before_the_first_class():
    assert STAR(HCSOINN()).align(lambda _: pytest.fail("there are no anchors")).anchors == []


def test_a_pickled_aligner_carries_on_with_its_own_head():
    star = tracked()
    twin = pickle.loads(pickle.dumps(star)).align(lambda ids: X[ids] + SHIFT)
    np.testing.assert_allclose(twin.head.means_, star.head.means_ + SHIFT, atol=1e-5)


def spoil_last_class(ids):
    return np.where(y[ids, None] == 2, np.nan, X[ids] + 1)


REFUSALS = {
    "NaN": (lambda star: star.align(spoil_last_class, 4), ValueError, "NaN"),
    "too few rows": (lambda star: star.align(lambda ids: X[ids[:1]]), ValueError, r"shape \[1, 16\]"),
    "embedded width": (lambda star: star.align(lambda ids: X[ids, :5], 4), ValueError, r"\[4, 5\], not \[4, 16\]"),
    "embed fails": (lambda star: star.align(lambda ids: X[:140][ids], 4), IndexError, "out of bounds"),
    "batch size": (lambda star: star.align(lambda ids: X[ids], 0), ValueError, "batch_size"),
    "unknown class": (lambda star: star.select(X, y + 1, IDS), ValueError, "class 3"),
    "selected width": (lambda star: star.select(X[:, :5], y, IDS), ValueError, "5 features.* 16 features"),
    "too few samples": (lambda star: star.select(X, y, IDS[1:]), ValueError, "209 samples"),
}


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_call_changes_nothing(call, error, message):
    star = tracked()
    before = pickle.dumps(star)
    with pytest.raises(error, match=message):
        call(star)
    assert pickle.dumps(star) == before


@pytest.mark.parametrize("label", [1, 5], ids=["known class", "new class"])
def test_a_forgotten_select_is_refused(label):
    star = tracked()
    star.head.partial_fit(X[:1], [label])
    with pytest.raises(ValueError, match=f"class {label} .* `select`"):
        star.align(lambda ids: X[ids])


@pytest.mark.parametrize("lam", [0, -1, 1.5, np.nan])
def test_lam_is_a_weight(lam):
    with pytest.raises(ValueError, match="lam"):
        STAR(HCSOINN(), lam)
