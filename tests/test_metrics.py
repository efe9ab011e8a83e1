"""PILOT's metrics, against values worked by hand."""

import numpy as np
import pytest

from hcsoinn.utils.report.metrics import History


def test_three_tasks_by_hand():
    history, tasks = History(), [range(2), range(2, 4), range(4, 5)]
    history.add(np.array([[0, 1], [0, 1], [1, 0]]), np.array([0, 1, 1]), tasks[:1])
    history.add(np.array([[0, 1], [1, 0], [1, 0], [2, 0], [3, 0]]), np.array([0, 1, 1, 2, 3]), tasks[:2])
    ranked = np.array([[4, 0], [4, 0], [1, 0], [2, 0], [4, 3], [4, 0]])
    grouped = history.add(ranked, np.array([0, 1, 1, 2, 3, 4]), tasks)

    assert str(grouped) == "{'total': 50.0, '00-01': 33.33, '02-03': 50.0, '04-04': 100.0, 'old': 40.0, 'new': 100.0}"
    assert history.summary() == {
        "top1": [66.67, 100.0, 50.0],
        "top5": [100.0, 100.0, 83.33],
        "average": pytest.approx(216.67 / 3),
        "last": 50.0,
        "forgetting": pytest.approx((66.67 + 50) / 2),
        "matrix": [[66.67, 100.0, 33.33], [0, 100.0, 50.0], [0, 0, 100.0]],
    }


def test_what_has_no_images_has_no_figure():
    history = History()
    assert history.add(np.empty((0, 1)), np.empty(0), [range(1)]) == {
        "total": None,
        "00-00": None,
        "old": 0,
        "new": None,
    }
    history.add(np.array([[1, 0]]), np.array([1]), [range(1), range(1, 2)])
    assert (history.average, history.forgetting) == (100, None)
