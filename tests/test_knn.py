"""The k-NN head, against scikit-learn's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier
from torch.testing import assert_close

from hcsoinn import load
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.utils.classifiers import knn
from tests.helpers import Stream, as_options, copy_classes
from tests.inspection import training_features


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 7, 500, None])
def test_votes_are_scikit_learns_and_the_nearest_feature_ranks_the_rest(k, metric, monkeypatch):
    monkeypatch.setattr(knn, "PAIRS", 400)
    rng = np.random.default_rng(0)
    bank, queries = rng.normal(size=(2, 60, 5)).astype(np.float32)
    labels = rng.permutation(60) % 6 * 2
    head = knn.KNN(k, metric)
    for rows in (slice(4), slice(4, None)):
        head.partial_fit(torch.from_numpy(bank[rows]), torch.from_numpy(labels[rows]))
        scores = head.class_scores(torch.from_numpy(queries)).numpy()

    theirs = KNeighborsClassifier(min(k or 60, 60), weights="distance", metric=metric).fit(bank, labels)
    votes = scores.clip(min=0)
    assert_allclose(votes / votes.sum(1, keepdims=True), theirs.predict_proba(queries), atol=1e-4)
    nearest = np.stack([cdist(queries, bank[labels == label], metric).min(1) for label in theirs.classes_], axis=1)
    assert_allclose(scores[votes == 0], -nearest[votes == 0], atol=1e-5)
    assert_array_equal(theirs.classes_[head.class_scores(torch.from_numpy(bank)).argmax(1)], labels)


def test_only_the_upper_bound_follows_the_drift(tiny, small):
    stream = Stream(tiny | small, "icarl", use_knn=True, knn_upperbound=True, max_epochs=1, lrate=0.1)
    before, _ = training_features(stream.learn())
    now, _ = training_features(stream.learn())
    stale, fresh = (stream.pipeline.heads[name] for name in ("KNN", "KNN-upperbound"))
    assert not torch.allclose(before, now[:18], atol=0.01)
    assert_close(stale.classifier.bank, torch.cat([before, now[18:]])[:, 0], atol=1e-4, rtol=1e-4)
    assert_close(fresh.classifier.bank, now[:, 0], atol=1e-4, rtol=1e-4)
    assert (stale.stored_images(), fresh.stored_images()) == (set(), set(range(30)))


def test_a_saved_bank_goes_on(learn, pictures, queries, tmp_path):
    keys = {"model_name": "simplecil_knn", "knn_use_all": False, "knn_k": 3, "knn_upperbound": True}
    learn("m", copy_classes(pictures, tmp_path / "some", [0, 1], "[012].png"), *as_options(keys), "--keep-images")
    learn("m", pictures)
    model = load("m")
    assert (model.head, len(model._state.index.pixels)) == ("KNN", 36)
    assert model.predict(queries) == [path.parent.name for path in queries]
    assert_allclose(load("m", "KNN-upperbound").scores(queries), model.scores(queries), rtol=1e-3)


def test_keys_that_would_mislead_get_a_notice_or_are_refused(refusal):
    assert make_settings({"model_name": "simplecil_knn", "knn_k": 5})[1] == ["knn_k (as knn_use_all is true)"]
    assert "test images" in refusal("--config=simplecil", "--set=knn_prune_zero_usage=true")
    assert "needs use_knn" in refusal("--config=simplecil", "--set=knn_upperbound=true")
