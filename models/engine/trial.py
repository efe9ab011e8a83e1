"""A method on a stream that takes seconds and needs no download: six colours under noise, and a random ViT-Tiny."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from hcsoinn.backbone.names import TINY
from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine import factory
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.live import LiveSource
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.models.task import Batch
from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.tasks import class_incremental, split_classes
from hcsoinn.utils.machine import Machine

KEYS: dict[str, Any] = {
    "dataset": "none",
    "backbone_type": TINY,
    "image_size": 32,
    "precision": "float32",
    "device": "cpu",
    "init_cls": 3,
    "increment": 2,
    "max_epochs": 2,
    "seed": [1],
    # Fewer images are stored than there are, so that it shows if another one is read.
    "memory_size": 12,
    "memory_per_class": 2,
    "hcsoinn_max_proto_per_class": 3,
    "star_anchors_per_class": 2,
}


def trial_keys(folder: Path, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a trial. Unless they name weights, random ones are written to the folder."""
    keys = KEYS | dict(keys)
    if "backbone_weights" not in keys:
        keys["backbone_weights"] = str(folder / "random.safetensors")
        torch.manual_seed(0)
        save_file(timm.create_model(make_settings(keys)[0].backbone_type).state_dict(), keys["backbone_weights"])
    return keys


def colours() -> Dataset:
    """Six classes, with six training and three test images each."""
    rng = np.random.default_rng(0)
    means = rng.uniform(40, 215, (6, 1, 1, 3))

    def split(count: int) -> Split:
        labels = np.arange(6, dtype=np.int64).repeat(count)
        pixels = means[labels] + rng.normal(0, 25, (len(labels), 40, 40, 3))
        return Split(pixels.clip(0, 255).astype(np.uint8), labels, Image.fromarray)

    return Dataset(split(6), split(3), list("abcdef"))


class Trial:
    """A method on its data, one task at a time. On the colours, the tasks have three classes, two and one."""

    backbones: ClassVar[dict[tuple, Extractor]] = {}  # each is loaded once

    def __init__(self, keys: Mapping[str, Any], data: Dataset | None = None) -> None:
        self.settings = settings = make_settings(keys)[0]
        self.data = data = data or colours()
        machine = Machine.choose(settings.device, workers=0)
        self.tasks = split_classes(len(data.class_names), settings.init_cls, settings.increment)
        self.task_data = class_incremental(data, self.tasks)
        kind = (settings.backbone_type, settings.backbone_weights, settings.image_size, settings.precision, machine)
        if kind not in self.backbones:
            self.backbones[kind] = factory.make_backbone(settings, machine)
        self.learner = factory.make_learner(settings, self.backbones[kind], len(self.tasks), settings.seed[0])
        self.source = LiveSource(self.learner, settings.seed[0], machine.device)
        loaders = (
            Loader(split, factory.make_preprocessing(self.learner), machine) for split in (data.train, data.test)
        )
        self.source.train, self.source.test = (Embedder(self.learner, loader) for loader in loaders)
        self.pipeline = Pipeline(self.source, settings)

    def learn(self, count: int = 1) -> Self:
        for task in self.task_data[len(self.source.tasks) :][:count]:
            self.pipeline.learn(task)
        return self

    def batch(self, ids: Iterable[int] = range(8)) -> Batch:
        """Test images."""
        return Batch(*next(self.source.test.loader([np.array(ids)])), self.learner.backbone)

    @torch.no_grad()
    def embed(self, ids: Iterable[int] = range(8)) -> Tensor:
        """The features of test images, computed afresh in one batch and without their labels."""
        batch = self.batch(ids)
        return self.learner.embed(replace(batch, labels=torch.full_like(batch.labels, -1)), self.source.segments)

    def scores(self, features: Tensor) -> dict[str, Tensor]:
        """Each head's, by its name."""
        return dict(self.pipeline.scores(self.source.as_queries(features)))
