"""From a config's keys to settings and a learner. A method is the file `models/<model_name>.py`."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn

from hcsoinn import models
from hcsoinn.backbone.checkpoints import TINY, existing_weights, feature_width, load_checkpoint
from hcsoinn.backbone.vit import ViT
from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.base import Learner
from hcsoinn.models.settings import Settings
from hcsoinn.utils.data.catalogue import PILOT_SETS, is_feature_file
from hcsoinn.utils.data.dataset import Dataset
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError, suggest
from hcsoinn.utils.files import file_digest
from hcsoinn.utils.machine import Machine

PUBLISHED_NAMES = {"simplecil_hc_soinn": "simplecil_hcsoinn"}
QUICK = {"backbone_type": TINY, "image_size": 96, "train_per_class": 8, "test_per_class": 4, "max_epochs": 1}


def _files() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(models.__path__)]


def _method(name: str) -> ModuleType | None:
    module = import_module(f"{models.__name__}.{name}") if name in _files() else None
    is_method = hasattr(module, "Settings") and getattr(module, "Learner", Learner) is not Learner
    return module if is_method else None


def method_names() -> list[str]:
    return [name for name in _files() if _method(name)]


def quick(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys scaled down for a trial on a CPU. A file of weights stays only if it is ViT-Tiny's."""
    return {**keys, **QUICK} | ({} if keys.get("backbone_type") == TINY else {"backbone_weights": None})


def method_name(keys: Mapping[str, Any]) -> str:
    name = str(keys.get("model_name", "")).lower()
    return PUBLISHED_NAMES.get(name, name)


def make_settings(keys: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The settings of the method that the keys name, and the keys that have no effect."""
    name = method_name(keys)
    if (method := _method(name)) is None:
        known = method_names()
        fault = f"no method is called {name!r}" if name else "missing"
        raise UserError(f"model_name: {fault}{suggest(name, known) or '; choose from ' + ', '.join(known)}")
    settings, ignored = method.Settings.parse({**keys, "model_name": name})
    if is_feature_file(settings.dataset) and method.Learner.needs_vit:
        raise UserError(f"dataset: {name} trains on images, and {settings.dataset} holds features; use simplecil")
    return settings, ignored


def learner_class(settings: Settings) -> type[Learner]:
    """With `use_hc_soinn`, a baseline's `*_hcsoinn` file has its say, if there is one."""
    pair = _method(f"{settings.model_name}_hcsoinn") if settings.use_hc_soinn else None
    return cast(ModuleType, pair or _method(settings.model_name)).Learner


def digests(settings: Settings, data: Dataset) -> dict[str, str | None]:
    """The content behind the two keys that name files. A named set is large and does not change, so it is not read."""
    weights = settings.backbone_weights
    content = data.digest(read_files=settings.dataset not in PILOT_SETS)
    return {"dataset": content, "backbone_weights": weights and file_digest(existing_weights(weights))}


def make_backbone(settings: Settings, machine: Machine) -> Extractor:
    if is_feature_file(settings.dataset):
        return Extractor(nn.Identity(), width=0)
    bfloat16 = settings.precision != "float32" and machine.has_bfloat16()
    if settings.precision == "bfloat16" and not bfloat16:
        raise UserError(f"precision: this {machine.device.type} has no bfloat16 in hardware; use float32")
    model: Any = load_checkpoint(settings.backbone_type, settings.backbone_weights, settings.image_size)
    if ViT.can_run(model):
        return ViT(model, model.num_features, bfloat16)
    if learner_class(settings).needs_vit:
        raise UserError(
            f"backbone_type: {settings.model_name} needs a plain ViT, which {settings.backbone_type} is not"
        )
    return Extractor(model, feature_width(model, settings.image_size), bfloat16)


def make_learner(settings: Settings, backbone: Extractor, n_tasks: int, seed: int) -> Learner:
    torch.manual_seed(seed)
    return learner_class(settings)(settings, cast(ViT, backbone), n_tasks)


def make_preprocessing(learner: Learner) -> Preprocessing | None:
    settings = learner.settings
    if is_feature_file(settings.dataset):
        return None
    chosen = Preprocessing.of_backbone(cast(dict, learner.backbone.model.pretrained_cfg))
    size = settings.image_size or chosen.size
    if settings.preprocessing == "pilot":
        chosen = learner.pilot_preprocessing()
    if settings.dataset == "digits":  # a small crop or a mirror image is no longer that digit
        chosen = replace(chosen, min_area=0.8, mirror=False)
    return replace(chosen, size=size)
