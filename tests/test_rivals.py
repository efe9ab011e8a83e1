"""The rival heads against their published rules, and the script that compares all heads."""

import runpy
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from hcsoinn import HCSOINN
from hcsoinn.utils.classifiers.fecam import FeCAM
from hcsoinn.utils.classifiers.ranpac import RanPAC
from hcsoinn.utils.classifiers.slda import SLDA
from hcsoinn.utils.storage.state import count_bytes
from tests.helpers import ROOT, Stream, needs_cuda
from tests.test_head_state import as_loaded
from tests.test_whitening import blobs

X, y = blobs([60] * 4)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def scores_after_pieces(make, device):
    """The last classes come first, then pieces of all. Between two pieces the head is scored, saved and restored."""
    head, features, labels = make(), torch.tensor(X, device=device), torch.tensor(y, device=device)
    for rows in (range(120, 240, 2), range(1, 240, 2), range(0, 120, 2)):
        head.partial_fit(features[list(rows)], labels[list(rows)])
        copy = make().restore(as_loaded(head.state())).to(device)
        torch.testing.assert_close(copy.class_scores(features), head.class_scores(features))
        head = copy
    return head, head.class_scores(features).cpu().numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_ranpac_is_ridge_regression_on_random_features(device):
    head, scores = scores_after_pieces(lambda: RanPAC(size=80), device)
    lifted = np.maximum(X @ head.projection.cpu().numpy(), 0)
    expected = Ridge(float(head.ridge), fit_intercept=False).fit(lifted, np.eye(4)[y]).predict(lifted)
    assert_allclose(scores, expected, atol=5e-3)


def test_ranpac_chooses_its_ridge_on_a_fifth_of_the_task():
    head = RanPAC(size=300)
    head.partial_fit(torch.tensor(X), torch.tensor(y))
    order = torch.randperm(240, generator=torch.Generator().manual_seed(0)).numpy()
    lifted, targets = np.maximum(X @ head.projection.numpy(), 0)[order], np.eye(4)[y[order]]

    def error(ridge):
        fitted = Ridge(ridge, fit_intercept=False).fit(lifted[:192], targets[:192])
        return np.square(fitted.predict(lifted[192:]) - targets[192:]).sum()

    assert float(head.ridge) == min(10.0 ** np.arange(-4, 9), key=error)


@pytest.mark.parametrize("device", DEVICES)
def test_slda_is_linear_discriminant_analysis(device):
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y).decision_function(X) - np.log(1 / 4)
    assert_allclose(scores_after_pieces(SLDA, device)[1], expected, rtol=0.01, atol=0.2)  # all but ε


@pytest.mark.parametrize("device", DEVICES)
def test_fecam_is_a_mahalanobis_distance_for_each_class(device):
    units, scores = normalize(X), scores_after_pieces(FeCAM, device)[1]
    for label in range(4):
        covariance = np.cov(units[y == label].T)
        covariance += covariance.diagonal().mean() * np.eye(12)
        correlation = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
        mean = normalize(units[y == label].mean(0, keepdims=True))
        distances = cdist(units, mean, "mahalanobis", VI=np.linalg.inv(correlation))
        assert_allclose(-scores[:, label], distances[:, 0] ** 2, rtol=1e-3)


@pytest.mark.parametrize("make", [lambda: RanPAC(size=80), SLDA, FeCAM])
@pytest.mark.parametrize("count", [1, 3])
def test_one_sample_a_class_gives_finite_scores(make, count):
    head, features = make(), torch.tensor(X[::60][:count])
    head.partial_fit(features, torch.arange(count))
    assert head.class_scores(features).isfinite().all()
    assert head.class_scores(features).shape == (count, count)


@pytest.mark.parametrize("method", ["simplecil", "cllora"])
def test_a_config_key_switches_the_rivals_on(tiny, method, monkeypatch):
    monkeypatch.setattr(RanPAC.__init__, "__defaults__", (200,))
    rivals = ["RanPAC", "SLDA", "FeCAM"]
    stream = Stream(tiny, method, rivals=rivals).learn(3)
    scores = stream.scores(stream.embed(range(18)))
    for name in rivals:
        assert (scores[name].argmax(1).numpy() == stream.data.test.labels).mean() > 0.6, name
        assert stream.pipeline.heads[name].facts()["bytes"] > 192 * 192 * 4


def test_the_script_tabulates_every_head(tmp_path, monkeypatch, capsys):
    def run(*argv):
        monkeypatch.setattr(sys, "argv", ["heads.py", *map(str, argv)])
        runpy.run_path(str(ROOT / "scripts" / "heads.py"), run_name="__main__")
        lines = [[cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()[2:]]
        return {cells[2]: cells[3:5] for cells in lines if len(cells) > 1}

    monkeypatch.setattr(RanPAC.__init__, "__defaults__", (80,))
    features, labels = blobs([40] * 5, width=200)
    train, test, path = (features[::2], labels[::2]), (features[1::2], labels[1::2]), tmp_path / "blobs.npz"
    np.savez(path, train_features=train[0], train_labels=train[1], test_features=test[0], test_labels=test[1])
    table, head = run(path, "--device", "cpu"), HCSOINN(whiten=True).fit(*train)
    assert list(table) == ["NCM", "HC-SOINN", "HC-SOINN-W", "RanPAC", "SLDA", "FeCAM"]
    assert table["HC-SOINN-W"] == [f"{100 * head.score(*test):.2f}", f"{count_bytes(head.state()) / 1e6:.1f}"]
    assert run(path, "--train-per-class", 1, "--heads", "HC-SOINN") == {
        "HC-SOINN": [run(path, "--train-per-class", 1)["NCM"][0], "0.0"]
    }
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path / "missing.npz")
    assert "missing.npz" in capsys.readouterr().err
