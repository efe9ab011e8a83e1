"""`embed`: a data set's frozen features as a feature file. A stopped export goes on where it was."""

import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from hcsoinn.models.engine import factory
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.settings import Settings
from hcsoinn.utils import distributed
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.names import is_feature_file
from hcsoinn.utils.data.tasks import arrange
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.log import log, progress
from hcsoinn.utils.storage.files import claimed, digest, replacing
from hcsoinn.utils.storage.identity import Description

PART_SIZE = {"cpu": 512, "cuda": 8192}  # images between two saves


def export_features(settings: Settings, machine: Machine, data_root: Path, path: Path) -> None:
    if not is_feature_file(path.name):
        raise UserError(f"{path}: a feature file's name ends in .npz")
    if path.exists():
        raise UserError(f"{path} exists; delete it or choose another name")
    if is_feature_file(settings.dataset):
        raise UserError(f"{settings.dataset} holds features already")
    data = load_dataset(settings.dataset, data_root)
    digests = factory.digests(settings, data)
    learner = factory.make_learner(settings, factory.make_backbone(settings, machine), n_tasks=1, seed=0)
    config = settings.model_dump(mode="json") | {"precision": learner.backbone.precision}
    job = digest(Description(config, digests).identity())
    preprocessing = factory.make_preprocessing(learner.to(machine.device).eval())
    order = np.arange(len(data.class_names))[: settings.max_classes]
    data = arrange(data, order, settings.train_per_class, settings.test_per_class)

    parts = path.with_name(f"{path.name}.{job}.parts")  # named by the job, so parts of another are never mixed in
    arrays = {"class_names": np.array(data.class_names)}
    with claimed(parts) if distributed.is_main() else nullcontext():
        for name, split in (("train", data.train), ("test", data.test)):
            embedder = Embedder(learner, Loader(split, preprocessing, machine))
            arrays[f"{name}_features"] = _embed_in_parts(embedder, parts, name)
            arrays[f"{name}_labels"] = split.labels
        if not distributed.is_main():
            return
        with replacing(path) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    shutil.rmtree(parts)
    log.info(f"{path}: {len(data.train)} training and {len(data.test)} test features from {settings.backbone_type}")


def _embed_in_parts(embedder: Embedder, folder: Path, name: str) -> np.ndarray:
    total, size = len(embedder.loader.split), PART_SIZE[embedder.loader.machine.device.type]
    features = np.empty((total, embedder.learner.backbone.width), dtype=np.float32)
    for start in progress(range(0, total, size), name):
        ids = np.arange(start, min(start + size, total))
        part = folder / f"{name}-{start}-{len(ids)}.npy"
        if distributed.on_rank0(part.exists):
            features[ids] = distributed.on_rank0(partial(np.load, part))
            continue
        features[ids] = embedder(ids, [0])[:, 0].cpu().numpy()
        embedder.keep(set())
        if distributed.is_main():
            with replacing(part) as file:
                np.save(file, features[ids])
    return features
