"""Changes to a large model, with the backbone's share left out.

A random projection to ViT-B/16's width stands in for the backbone, and the model's photos are small patterns.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count as counter
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import timm
from torch import nn

from hcsoinn import create, load
from hcsoinn.backbone.names import IN1K
from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine import factory
from hcsoinn.models.saved import validation
from hcsoinn.models.saved.editing import Edit
from hcsoinn.models.saved.model import Model
from hcsoinn.models.saved.opening import load_folder
from hcsoinn.utils.data.dataset import FINGERPRINT_BYTES
from hcsoinn.utils.data.sample_index import FORGOTTEN
from hcsoinn.utils.report.tables import Number, Table

from .timing import Bench, count

WIDTH = 768


@contextmanager
def stand_in(width: int = WIDTH) -> Iterator[None]:
    network = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, width)).requires_grad_(False)
    network.pretrained_cfg = cast(Any, timm.get_pretrained_cfg(IN1K)).to_dict()
    logging.disable(logging.INFO)
    try:
        with patch.object(factory, "make_backbone", return_value=Extractor(network, width)):
            yield
    finally:
        logging.disable(logging.NOTSET)


def model_of(folder: Path, features: np.ndarray, labels: np.ndarray) -> Model:
    """The model that photos with these embeddings [n, width] would give. Photo i was learned from `/<i>.jpg`."""
    state, rng, ids = create(folder, device="cpu")._state, np.random.default_rng(0), np.arange(len(labels))
    fingerprints = [rng.bytes(FINGERPRINT_BYTES) for _ in ids]
    state.index.add(fingerprints, np.full(len(ids), FORGOTTEN), [f"/{id_}.jpg" for id_ in ids])
    state.embeddings.add(ids, features[:, None])
    edit = Edit(state, {})
    with patch.object(state, "drop_stale_embeddings"):
        edit.is_exact = True
        edit.apply(labels, [f"class {label}" for label in range(labels.max() + 1)])
    folder.mkdir()
    state.save(edit.images)
    return load_folder(folder, None, "cpu", {})


def growth(bench: Bench) -> Table:
    sizes = bench.sizes(10, 100, 1000)
    columns = [_time_changes(bench, classes) for classes in sizes]
    rows: list[list[str | Number]] = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return Table(["Classes of 100 images", *(f"{size:,}" for size in sizes)], rows)


def _time_changes(bench: Bench, classes: int) -> dict[str, Number]:
    rng, labels, turn = np.random.default_rng(0), np.arange(classes).repeat(100), counter()
    features = rng.standard_normal((classes, WIDTH), np.float32)[labels]
    features += rng.standard_normal(features.shape, np.float32)

    def photos() -> np.ndarray:
        return rng.integers(0, 256, (10, 32, 32, 3), dtype=np.uint8)

    with tempfile.TemporaryDirectory() as scratch, stand_in():
        model = model_of(folder := Path(scratch, "model"), features, labels)
        size, stray = sum(map(os.path.getsize, folder.iterdir())) // 10**6, photos()[0]
        model.learn(stray, "class 2")
        cases: dict[str, Callable[[], object]] = {
            "Open (s)": lambda: load(folder, device="cpu"),
            "Calibrate (s)": lambda: validation.calibration(model._state.copy(), model.head),
            "Cross-validate every image, for info (s)": lambda: validation.cross_validate(model._state, model.head),
            "Forget an image (s)": lambda: model.forget(images=f"/{next(turn)}.jpg"),
            "Move an image (s)": lambda: model.learn(stray, f"class {next(turn) % 2}"),
            "Add a class (s)": lambda: model.learn(photos(), f"new {next(turn)}"),
        }
        return {"Model (MB)": count(size)} | {name: Number(bench.best(case)[0]) for name, case in cases.items()}
