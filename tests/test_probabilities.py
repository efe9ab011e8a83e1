"""The temperature, and the probabilities that it gives."""

import numpy as np
import pytest
from scipy.special import softmax

from hcsoinn.utils.topology.temperature import DEFAULT_TEMPERATURE, HOTTEST, fit_temperature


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
