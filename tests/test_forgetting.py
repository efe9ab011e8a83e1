"""Forgetting and relabelling classes, against a classifier that learned the final data once."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from hcsoinn import HCSOINN, STAR
from tests.test_whitening import blobs

X, y = blobs([70, 9, 1, 30, 5])


def assert_same_state(head, expected):
    state, expected = head.state(), expected.state()
    assert state.keys() == expected.keys()
    for name in state:
        assert_allclose(state[name], expected[name], rtol=0, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("gone", [[0], [2], [1, 3], [0, 1, 3, 4]], ids=str)
def test_a_forgotten_class_leaves_no_trace(gone, whiten):
    head, kept = HCSOINN(whiten=whiten).fit(X, y), ~np.isin(y, gone)
    head.predict(X)
    head.forget(torch.tensor(gone), X, y)
    expected = HCSOINN(whiten=whiten).fit(X[kept], y[kept])
    assert_same_state(head, expected)
    assert_allclose(head.class_scores(X), expected.class_scores(X), atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_samples_moved_between_classes_give_the_classifier_of_the_final_labels(seed):
    rng, labels = np.random.default_rng(seed), y.copy()
    head = HCSOINN(whiten=True).fit(X, labels)
    for row, new in zip(rng.integers(len(X), size=8), rng.integers(6, size=8), strict=True):
        touched = [labels[row], new]
        head.forget(set(touched) & set(head.classes_), X, labels)
        labels[row] = new
        head.partial_fit(X[np.isin(labels, touched)], labels[np.isin(labels, touched)])
    assert_same_state(head, HCSOINN(whiten=True).fit(X, labels))


def test_without_samples_the_covariance_stays():
    head = HCSOINN(whiten=True).fit(X, y)
    covariance = head.scatter_ / (115 - 5)
    assert_allclose(head.forget([0]).scatter_ / (45 - 4), covariance)


def test_forgetting_every_class_leaves_it_unfitted():
    head = HCSOINN(whiten=True).fit(X, y).forget(range(5))
    with pytest.raises(NotFittedError):
        head.predict(X)
    assert head.partial_fit(X[:, :3], y.astype(str)).means_.shape == (5, 3)


@pytest.mark.parametrize(
    ("new", "classes", "columns"),
    [({0: 4, 4: 0}, [0, 1, 2, 3, 4], [4, 1, 2, 3, 0]), (dict(enumerate("edcba")), list("abcde"), [4, 3, 2, 1, 0])],
)
def test_relabelling_reorders_the_columns(new, classes, columns):
    head = HCSOINN(whiten=True).fit(X, y)
    scores = head.class_scores(X)
    assert head.relabel(new).classes_.tolist() == classes
    assert_allclose(head.class_scores(X), scores[:, columns], atol=1e-9)


def test_anchors_go_with_their_class():
    head = HCSOINN().fit(X, y)
    star = STAR(head, lam=1).select(X, y, range(len(X))).forget([0]).relabel({4: 0})
    assert set(y[star.anchors]) == {1, 2, 3, 4}
    star.align(lambda ids: X[ids] + y[ids, None])
    assert_array_equal(head.classes_, [0, 1, 2, 3])
    assert_allclose(head.means_[0], X[y == 4].mean(axis=0) + 4, atol=1e-5)


REFUSALS = {
    "a stranger": (lambda head: head.forget([0, 9]), "class 9"),
    "a lone label": (lambda head: head.forget(0), "list of labels"),
    "no y": (lambda head: head.forget([0], X), "both X and y"),
    "too few samples": (lambda head: head.forget([0], X[1:], y[1:]), "learned 70 samples, but X holds 69"),
    "no samples": (lambda head: head.forget([0], X[70:], y[70:]), "X holds 0"),
    "other samples": (lambda head: head.forget([0], X + 0.01, y), "other samples"),
    "relabel a stranger": (lambda head: head.relabel({9: 10}), "class 9"),
    "a merge": (lambda head: head.relabel({0: 1}), "Two classes would have the label 1"),
    "mixed labels": (lambda head: head.relabel({0: "a"}), "strings and numbers"),
}


@pytest.mark.parametrize(("call", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_edit_changes_nothing(call, message):
    head = HCSOINN(whiten=True).fit(X, y)
    before = pickle.dumps(head)
    with pytest.raises(ValueError, match=message):
        call(head)
    assert pickle.dumps(head) == before
