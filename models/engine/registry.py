"""From a config's keys to a method's settings, without waiting for torch. A method is `models/<model_name>.py`."""

import re
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hcsoinn import models
from hcsoinn.backbone.names import TINY
from hcsoinn.models.engine.settings import Settings
from hcsoinn.utils.data.names import is_feature_file
from hcsoinn.utils.errors import UserError, suggest

if TYPE_CHECKING:
    from hcsoinn.models.base import Learner

PUBLISHED_NAMES = {"simplecil_hc_soinn": "simplecil_hcsoinn"}
QUICK = {"backbone_type": TINY, "image_size": 96, "train_per_class": 8, "test_per_class": 4, "max_epochs": 1}
DEFINITION = re.compile(rb"^(class )?(Settings|Learner)\b", re.MULTILINE)


def method_names() -> list[str]:
    """The files that define `Settings` or `Learner`. They are read, as most would import torch."""
    files = sorted(file for folder in models.__path__ for file in Path(folder).glob("[!.]*.py"))
    return [file.stem for file in files if file.stem not in ("base",) and DEFINITION.search(file.read_bytes())]


def method_name(keys: Mapping[str, Any]) -> str:
    name = str(keys.get("model_name", "")).lower()
    return PUBLISHED_NAMES.get(name, name)


def quick(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys scaled down for a trial on a CPU. A file of weights stays only if it is ViT-Tiny's."""
    return {**keys, **QUICK} | ({} if keys.get("backbone_type") == TINY else {"backbone_weights": None})


def make_settings(keys: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The settings of the method that the keys name, and the keys that have no effect."""
    name, known = method_name(keys), method_names()
    if name not in known:
        fault = f"no method is called {name!r}" if name else "missing"
        raise UserError(f"model_name: {fault}{suggest(name, known) or '; choose from ' + ', '.join(known)}")
    recipe = f"{models.__name__}.recipes.{name}"
    home = import_module(recipe if find_spec(recipe) else f"{models.__name__}.{name}")
    if not hasattr(home, "Settings"):
        raise UserError(f"model_name: {home.__file__} defines no Settings")
    settings, ignored = home.Settings.parse({**keys, "model_name": name})
    if is_feature_file(settings.dataset) and settings.needs_vit:
        raise UserError(f"dataset: {name} trains on images, and {settings.dataset} holds features; use simplecil")
    return settings, ignored


def learner_class(settings: Settings) -> type[Learner]:
    """The method's own, or else that of the method whose settings it extends. With the plugin, `*_hcsoinn` is first."""
    name, known = settings.model_name, method_names()
    extended = [base.__module__.rpartition(".")[2] for base in type(settings).__mro__]
    for each in [f"{name}_hcsoinn"] * settings.use_hc_soinn + [name, *extended]:
        learner = each in known and getattr(import_module(f"{models.__name__}.{each}"), "Learner", None)
        if learner and learner.__module__ != f"{models.__name__}.base":
            return learner
    raise UserError(f"model_name: models/{name}.py defines no Learner")
