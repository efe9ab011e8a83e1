"""The temperature, and the probabilities that it gives."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from hcsoinn import HCSOINN
from hcsoinn.utils.topology.temperature import DEFAULT_TEMPERATURE, HOTTEST, fit_temperature
from tests.test_whitening import blobs


@pytest.mark.parametrize("temperature", [0.02, 0.3])
def test_the_temperature_that_drew_the_labels_is_found(temperature):
    rng = np.random.default_rng(0)
    scores = rng.uniform(size=(4000, 6))
    scores[::2, 0] = -np.inf
    columns = (scores / temperature + rng.gumbel(size=scores.shape)).argmax(axis=1)
    assert fit_temperature(scores, columns) == pytest.approx(temperature, rel=0.1)


def test_eight_samples_without_an_error_give_nine_chances_in_ten():
    temperature = fit_temperature(np.array([[0.7, 0.2]] * 8), np.zeros(8, dtype=int))
    assert softmax(np.array([0.7, 0.2]) / temperature)[0] == pytest.approx(0.9)


def test_scores_that_say_nothing():
    assert fit_temperature(np.array([[0.0, 1.0]] * 4), np.zeros(4, dtype=int)) == HOTTEST
    assert fit_temperature(np.ones((4, 1)), np.zeros(4, dtype=int)) == DEFAULT_TEMPERATURE
    assert fit_temperature(np.ones((0, 3)), np.zeros(0, dtype=int)) == DEFAULT_TEMPERATURE


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("size", [30, 150])
@pytest.mark.parametrize("distance", [0.25, 0.45])
def test_confidence_matches_accuracy_on_new_samples(distance, size, whiten):
    rng = np.random.default_rng(0)
    means, y, y_test = 1 + distance * rng.normal(size=(12, 48)), np.arange(12).repeat(size), np.arange(2400) % 12
    X, X_test = (means[labels] + rng.normal(size=(len(labels), 48)) for labels in (y, y_test))
    head = HCSOINN(whiten=whiten).fit(X, y)
    probabilities = head.predict_proba(X_test)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(probabilities.argmax(axis=1), head.predict(X_test))
    assert probabilities.max(axis=1).mean() == pytest.approx(head.score(X_test, y_test), abs=0.08)


@pytest.mark.parametrize("whiten", [False, True])
def test_probabilities_depend_only_on_what_was_learned(whiten):
    X, y = blobs([90, 20, 1, 20])
    expected = HCSOINN(whiten=whiten).fit(X, y).predict_proba(X)
    head = HCSOINN(whiten=whiten)
    for label in (3, 2, 0, 1):
        head.partial_fit(X[y == label], y[y == label]).predict_proba(X)
    assert_allclose(head.predict_proba(X), expected, atol=1e-4)
    restored = HCSOINN(whiten=whiten).restore(head.state()).relabel({0: 9})
    assert_allclose(restored.predict_proba(torch.tensor(X)), expected[:, [1, 2, 3, 0]], atol=1e-4)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("k_init", [1, 60])
@pytest.mark.parametrize("sizes", [[1], [9], [1, 1, 1], [1, 2]], ids=str)
def test_there_are_probabilities_with_little_or_nothing_to_hold_out(sizes, k_init, whiten):
    X, y = blobs(sizes)
    head = HCSOINN(whiten=whiten, k_init=k_init).fit(X, y)
    assert_allclose(head.predict_proba(X).sum(axis=1), 1)
    assert_array_equal(head.predict_proba(X).argmax(axis=1), head.predict(X))


def test_a_cluster_whose_samples_cancel_is_left_out():
    head = HCSOINN(k_init=1).fit([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.1, 1.0]], [0, 0, 1, 1])
    assert head.temperature_ == DEFAULT_TEMPERATURE
