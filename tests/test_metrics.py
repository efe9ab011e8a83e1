"""PILOT's metrics, against values worked by hand."""

import numpy as np
import pytest

from hcsoinn.utils.report import pilot_lines
from hcsoinn.utils.report.metrics import History


def test_three_tasks_by_hand(monkeypatch):
    history, tasks = History(), [range(2), range(2, 4), range(4, 5)]
    history.add(np.array([[0, 1], [0, 1], [1, 0]]), np.array([0, 1, 1]), np.zeros(3))
    history.add(
        np.array([[0, 1], [1, 0], [1, 0], [2, 0], [3, 0]]), np.array([0, 1, 1, 2, 3]), np.array([0, 0, 0, 1, 1])
    )
    ranked = np.array([[4, 0], [4, 0], [1, 0], [2, 0], [4, 3], [4, 0]])
    history.add(ranked, np.array([0, 1, 1, 2, 3, 4]), np.array([0, 0, 0, 1, 1, 2]))
    monkeypatch.setattr(pilot_lines.log, "debug", (lines := []).append)
    pilot_lines.log_task({"FC": history}, tasks)

    assert lines[1] == "CNN: {'total': 50.0, '00-01': 33.33, '02-03': 50.0, '04-04': 100.0, 'old': 40.0, 'new': 100.0}"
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
    history.add(np.empty((0, 1)), np.empty(0), np.empty(0))
    assert (history.top1, history.by_task) == ([None], [[None]])
    history.add(np.array([[1, 0]]), np.array([1]), np.array([1]))
    assert (history.average, history.forgetting) == (100, None)
