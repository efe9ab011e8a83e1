"""`learn` adding one class to a large model, with the backbone's share left out.

A random projection to ViT-B/16's width stands in for the backbone, and the model's classes are random features.
The time covers reading, checking, extending and saving the model.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from hcsoinn.backbone.names import IN1K
from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine import factory
from hcsoinn.models.saved.keys import new_settings
from hcsoinn.models.saved.learning import PLANNED_TASKS, Lesson
from hcsoinn.models.saved.model import Model
from hcsoinn.utils.data.dataset import FINGERPRINT_BYTES, Split
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.tables import Number, Table

from .timing import Bench, count

WIDTH = 768
CPU = Machine(torch.device("cpu"), workers=0)


def stand_in() -> Extractor:
    network = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, WIDTH)).requires_grad_(False)
    network.pretrained_cfg = cast(Any, timm.get_pretrained_cfg(IN1K)).to_dict()
    return Extractor(network, WIDTH)


def large_model(folder: Path, backbone: Extractor, classes: int, images: int) -> None:
    rng, labels = np.random.default_rng(0), np.arange(classes).repeat(images)
    features = rng.standard_normal((classes, WIDTH), np.float32)[labels]
    features += rng.standard_normal(features.shape, np.float32)
    split = Split(features, labels, torch.from_numpy)
    model = Model(folder, new_settings({})[0], backbone, CPU, PLANNED_TASKS)
    embedder = model.embedder(split)
    embedder.loader = Loader(split, None, CPU)
    with patch.object(backbone, "model", nn.Identity()):
        model.pipeline.learn(range(classes), embedder)
    model.classes = [f"class {label}" for label in range(classes)]
    model.index.add((rng.bytes(FINGERPRINT_BYTES) for _ in labels), labels)
    folder.mkdir()
    model._save(split)


def growth(bench: Bench) -> Table:
    backbone, rng, rows = stand_in(), np.random.default_rng(1), []

    def add_class(folder: Path) -> None:
        photos = Path(tempfile.mkdtemp(dir=folder.parent), f"class {rng.random()}")
        photos.mkdir()
        for index in range(10):
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(photos / f"{index}.png")
        Lesson(folder, photos.parent, {}).teach(CPU)

    for classes in bench.sizes(10, 100, 1000):
        with tempfile.TemporaryDirectory() as scratch, patch.object(factory, "make_backbone", return_value=backbone):
            large_model(folder := Path(scratch, "model"), backbone, classes, images=100)
            size = sum(map(os.path.getsize, folder.iterdir())) // 10**6
            rows.append([count(classes), count(size), Number(bench.best(partial(add_class, folder))[0])])
    return Table(["Classes of 100 images", "Model (MB)", "Adding a class (s)"], rows)
