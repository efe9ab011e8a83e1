"""Probabilities, the known flag, `info` and `--explain`."""

import csv
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import softmax

from hcsoinn import HCSOINN, UserError, create, load
from hcsoinn.models.saved import validation
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.data import embeddings
from hcsoinn.utils.folds import assign_folds
from scripts.benchmarks.growth import model_of, stand_in
from tests.helpers import copy_classes

WIDTH = 48


def samples(rng, means, count):
    labels = np.arange(len(means)).repeat(count)
    return (means[labels] + rng.standard_normal((len(labels), WIDTH))).astype(np.float32), labels


@pytest.fixture
def fitted(tmp_path):
    """The model of some features, and a function that gives its scores for others."""

    def fit(features, labels):
        with stand_in(WIDTH):
            model = model_of(tmp_path / "m", features, labels)
        return model, lambda rows: model._state.scores(torch.from_numpy(rows)[:, None], model.head).numpy()

    return fit


@pytest.mark.parametrize("copies", [1, 4])
def test_new_images_get_the_promised_shares_also_after_bursts_of_photos(copies, fitted):
    rng = np.random.default_rng(0)
    means = 0.4 * rng.standard_normal((12, WIDTH))
    features, labels = (each.repeat(copies, axis=0) for each in samples(rng, means, 25))
    model, score = fitted(features + 0.1 * rng.standard_normal(features.shape, np.float32), labels)
    queries, truth = samples(rng, means, 300)
    scores, calibration = score(queries), model.network().calibration()
    right = np.mean(scores.argmax(axis=1) == truth)
    assert 0.5 < right < 0.9
    assert calibration.probabilities(scores).max(axis=1).mean() == pytest.approx(right, abs=0.06)
    assert 0.92 < calibration.is_known(scores).mean() < 0.995
    assert 0.45 < calibration.is_known(scores, 0.5).mean() < 0.7


def test_a_calibration_is_a_softmax_and_a_quantile():
    calibration, scores = Calibration.of(0.5, np.arange(1.0, 100), 0, 100), np.array([[4.9, 1], [2, 5.1]], np.float32)
    assert_allclose(calibration.probabilities(scores), softmax(scores / 0.5, axis=1), rtol=1e-6)
    assert calibration.threshold(0.8) == pytest.approx(20)
    assert calibration.is_known(scores).tolist() == [False, True]
    assert calibration.is_known(-scores, 1).all()
    for rate in (0, 95, float("nan"), "0.9"):
        with pytest.raises(UserError, match="a share above 0"):
            calibration.is_known(scores, rate)


def test_near_copies_share_a_fold_and_no_class_is_held_out_whole():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((12, 200), np.float32).repeat(3, axis=0)
    features[:33] += 0.05 * rng.standard_normal((33, 200), np.float32)
    for folds in assign_folds(features, [np.arange(30), np.arange(30, 31), np.arange(33, 36)]):
        assert (folds[:30].reshape(10, 3) == folds[:30:3, None]).all()
        assert np.bincount(folds[:30]).tolist() == [6] * 5
        assert (folds[30:] == -1).all()


def test_swapped_labels_are_the_suspects_and_the_folds_are_honest(fitted):
    rng = np.random.default_rng(0)
    features, truth = samples(rng, rng.standard_normal((8, WIDTH)), 25)
    swapped, labels = rng.choice(200, 10, replace=False), truth.copy()
    labels[swapped] = (truth[swapped] + rng.integers(1, 8, 10)) % 8
    model, _ = fitted(features, labels)
    info, state = model.info(), model._state
    expected = {(f"/{row}.jpg", f"class {labels[row]}", f"class {truth[row]}") for row in swapped}
    assert {(each["path"], each["label"], each["suggested"]) for each in info["suspects"]} == expected
    assert info["cross_validation"] == {"images": 200, "accuracy": 95}
    assert sum(pair["images"] for pair in info["confused"]) == 10

    ids, folds = validation._folds(state, validation._usable_classes(state, model.head))
    held, _, scores = next(validation._held_out_scores(state, model.head, ids, folds.mixed))
    rest = state.index.in_order(np.setdiff1d(ids, held))
    assert_allclose(
        scores, HCSOINN(whiten=True).fit(features[rest], labels[rest]).class_scores(features[held]), atol=1e-4
    )


def test_a_calibration_scores_a_bounded_sample(fitted, monkeypatch):
    rng = np.random.default_rng(0)
    model, _ = fitted(*samples(rng, rng.standard_normal((40, WIDTH)), 10))
    monkeypatch.setattr(validation, "SAMPLED_IMAGES", 100)
    monkeypatch.setattr(validation, "HELD_OUT", 15)
    with patch.object(validation, "_scores", wraps=validation._scores) as scored:
        model.network().calibration()
    assert sum(len(call.args[2]) for call in scored.call_args_list) < 150


@pytest.mark.parametrize(("labels", "pattern"), [([0], "*"), ([0], "0.png"), ([0, 1], "0.png"), (range(4), "0.png")])
def test_one_class_and_one_photo_a_class(labels, pattern, small, pictures, tmp_path):
    photos = copy_classes(pictures, tmp_path / "p", labels, pattern)
    model = create(tmp_path / "m", **small).learn(photos)
    own = [*photos.glob("*/*"), *(path for name in model.classes for path in (pictures / "test" / name).iterdir())]
    assert model.is_known(own).mean() > 0.8
    assert not model.is_known(Image.fromarray(255 - np.array(Image.open(own[0]))), 0.1)[0]
    assert_allclose(model.predict_proba(own).sum(axis=1), 1, atol=1e-6)
    assert model.predict_proba(own).max(axis=1).min() > 0.5
    assert model.info()["images"] == len(list(photos.glob("*/*")))


def test_predict_explains_and_serves_scripts(learn, cli, refusal, pictures, queries, monkeypatch):
    monkeypatch.setattr(embeddings, "BLOCK", 5)
    learn("m", pictures)
    model, learned = load("m"), sorted(pictures.glob("train/*/*.png"))
    units, query = (
        rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in map(model.embed, (learned, queries[4]))
    )
    nearest = [str(learned[row]) for row in np.argsort(-units @ query[0])[:3]]
    Path("some").mkdir()
    Path("some/notes.txt").touch()
    with patch.object(validation, "_calibrate", side_effect=AssertionError):  # `learn` has saved the calibration
        status, output, error = cli(
            "predict", "m", queries[4], "some", "absent.png", "--json", "--explain", "--top-k=2"
        )
    (result,) = json.loads(output)
    assert (status, "notes.txt" in error, "absent.png" in error) == (2, True, True)
    assert (result["label"], len(result["top"])) == ("class-001", 2)
    assert [each["path"] for each in result["nearest"]] == nearest
    assert [line.split()[-1] for line in cli("predict", "m", queries[4], "--explain")[1].splitlines()[2:]] == nearest
    for rate, known in ((1, "yes"), (0.001, "no")):
        cli("predict", "m", queries[4], "--explain", "--csv=out.csv", f"--known-rate={rate}")
        assert [*csv.reader(Path("out.csv").read_text().splitlines())][1][-2:] == [known, " | ".join(nearest)]
    assert "--known-rate" in refusal("predict", "m", queries[4], "--known-rate=95")


def test_info_and_evaluate_with_unknown_classes(learn, cli, pictures, queries, tmp_path):
    photos = copy_classes(pictures, tmp_path / "p", range(3))
    shutil.move(photos / "class-000/0.png", photos / "class-001/stray.png")
    learn("m", photos)
    info = json.loads(cli("info", "m", "--json")[1])
    assert info["classes"] == {"class-000": 5, "class-001": 7, "class-002": 6}
    assert (info["stored"]["embeddings"], info["stored"]["images"]) == (18, 0)
    assert f"{photos}/class-001/stray.png: learned as class-001, looks like class-000" in cli("info", "m")[1]

    status, output, _ = cli("evaluate", "m", pictures, "--known-rate=0.8")
    known = load("m").is_known(queries, 0.8)
    assert (status, "on 9 images: 100.00" in output) == (0, True)
    assert f"Known images kept: {known[:9].sum()} of 9" in output
    assert f"Unknown images turned away: {9 - known[9:].sum()} of 9" in output
    assert known[:9].sum() > known[9:].sum()


@pytest.mark.parametrize("head", ["FC", "NCM", "HC-SOINN", "KNN", "FeCAM"])
def test_every_kind_of_head_is_calibrated(head, small, pictures, queries, tmp_path):
    model = create(tmp_path / "m", heads=[head], **small).learn(pictures)
    assert_array_equal(model.predict_proba(queries).argmax(axis=1), np.arange(6).repeat(3))
    assert model.predict_proba(queries).max(axis=1).mean() > 0.7
    assert model.is_known(queries).mean() > 0.8
