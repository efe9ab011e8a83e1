"""Measures a model's probabilities, its known flag and its suspects on frozen features, and prints a Markdown table.

    python scripts/trust.py FEATURES.npz...

`python main.py embed` writes such files. Every model is the one that `learn` would make of the photos.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.distance import cdist
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.growth import model_of, stand_in

from hcsoinn.models.saved.model import Model
from hcsoinn.utils.data.dataset import Dataset
from hcsoinn.utils.data.features import read_features
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.tables import Number, Table

BINS = 15
HALVES = 3


def learned(features: np.ndarray, labels: np.ndarray, scratch: str) -> Model:
    with stand_in(features.shape[1]):
        return model_of(Path(tempfile.mkdtemp(dir=scratch), "model"), features.astype(np.float32), labels)


def scores_of(model: Model, features: np.ndarray) -> np.ndarray:
    return model.network().state.scores(torch.from_numpy(features).float()[:, None], model.head).numpy()


def with_all_classes(data: Dataset, scratch: str) -> dict[str, float]:
    model = learned(data.train.items, data.train.labels, scratch)
    scores, calibration = scores_of(model, data.test.items), model.network().calibration()
    confidence, right = calibration.probabilities(scores).max(axis=1), scores.argmax(axis=1) == data.test.labels
    gaps = np.bincount(np.minimum(BINS * confidence, BINS - 1).astype(int), confidence - right)
    return {
        "Accuracy": right.mean(),
        "Calibration error": np.abs(gaps).sum() / len(right),
        "Known images kept": calibration.is_known(scores).mean(),
    }


def with_half_the_classes(data: Dataset, scratch: str, seed: int) -> dict[str, float]:
    classes = np.sort(np.random.default_rng(seed).permutation(len(data.class_names))[: len(data.class_names) // 2])
    train = data.train.take(np.flatnonzero(np.isin(data.train.labels, classes)))
    features, labels, queries = train.items, np.searchsorted(classes, train.labels), data.test.items
    model, known = learned(features, labels, scratch), np.isin(data.test.labels, classes)
    scores = scores_of(model, queries)
    passed = model.network().calibration().is_known(scores)

    means = np.stack([features[labels == label].mean(axis=0) for label in range(len(classes))])
    whitening = np.linalg.cholesky(LedoitWolf().fit(features - means[labels]).precision_)
    detectors = {
        "the top score": scores,
        "logistic regression": LogisticRegression(max_iter=200).fit(features, labels).predict_proba(queries),
        "Mahalanobis distance": -cdist(queries @ whitening, means @ whitening),
        "the nearest neighbour": cosine_similarity(queries, features),
    }
    return {
        "Half the classes: known images kept": passed[known].mean(),
        "Half the classes: the others turned away": 1 - passed[~known].mean(),
        **{f"AUROC of {name}": roc_auc_score(known, each.max(axis=1)) for name, each in detectors.items()},
    }


def with_swapped_labels(data: Dataset, scratch: str) -> dict[str, float]:
    rng, labels, n_classes = np.random.default_rng(0), data.train.labels.copy(), len(data.class_names)
    swapped = rng.choice(len(labels), len(labels) // 20, replace=False)
    labels[swapped] = (labels[swapped] + rng.integers(1, n_classes, len(swapped))) % n_classes
    suspects = learned(data.train.items, labels, scratch).info()["suspects"][: len(swapped)]
    found = np.isin(swapped, [int(Path(each["path"]).stem) for each in suspects])
    return {"Swapped labels among as many suspects": found.mean()}


def measure(data: Dataset) -> dict[str, float]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        halves = [with_half_the_classes(data, scratch, seed) for seed in range(HALVES)]
        means = {name: float(np.mean([half[name] for half in halves])) for name in halves[0]}
        return with_all_classes(data, scratch) | means | with_swapped_labels(data, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FEATURES.npz")
    files = parser.parse_args().files
    try:
        columns = [measure(data) for data in [*map(read_features, files)]]
    except UserError as error:
        parser.error(str(error))
    rows: list[list[str | Number]] = [
        [name, *(Number(100 * column[name], style=".1f") for column in columns)] for name in columns[0]
    ]
    print(Table(["In percent", *(file.stem for file in files)], rows).markdown())


if __name__ == "__main__":
    main()
