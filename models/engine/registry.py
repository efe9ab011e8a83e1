"""Every method by name, and the way from a config's keys to its settings, which does not wait for torch."""

import ast
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from hcsoinn import models
from hcsoinn.backbone.names import TINY, nearest_size
from hcsoinn.models.engine.settings import Settings
from hcsoinn.utils.config import code
from hcsoinn.utils.config.defaults import with_earlier_defaults
from hcsoinn.utils.data.names import is_feature_file
from hcsoinn.utils.errors import UserError, suggest
from hcsoinn.utils.storage.files import digest

if TYPE_CHECKING:
    from hcsoinn.models.base import Learner


class Method(NamedTuple):
    """Two modules under models/, or twice the path of a user's file."""

    settings: str
    learner: str


METHODS = {
    "simplecil": Method("recipes.simplecil", "simplecil"),
    "simplecil_knn": Method("simplecil_knn", "simplecil"),
    "dualprompt": Method("recipes.dualprompt", "dualprompt"),
    "coda_prompt": Method("recipes.coda_prompt", "coda_prompt"),
    "aper_adapter": Method("recipes.aper_adapter", "aper_adapter"),
    "aper_finetune": Method("recipes.aper_finetune", "aper_finetune"),
    "aper_ssf": Method("recipes.aper_ssf", "aper_ssf"),
    "aper_vpt": Method("recipes.aper_vpt", "aper_vpt"),
    "ease": Method("recipes.ease", "ease"),
    "sema": Method("recipes.sema", "sema"),
    "cllora": Method("recipes.cllora", "cllora"),
    "icarl": Method("recipes.icarl", "icarl"),
    "der": Method("recipes.der", "der"),
    "foster": Method("recipes.foster", "foster"),
    "memo": Method("recipes.memo", "memo"),
    # The paper's pairs: a baseline's learner, with settings that switch HC-SOINN on.
    "simplecil_hcsoinn": Method("simplecil_hcsoinn", "simplecil"),
    "dualprompt_hcsoinn": Method("dualprompt_hcsoinn", "dualprompt"),
    "coda_hcsoinn": Method("coda_hcsoinn", "coda_prompt"),
    "aper_hcsoinn": Method("aper_hcsoinn", "aper_adapter"),
    "ease_hcsoinn": Method("recipes.ease_hcsoinn", "ease_hcsoinn"),
    "sema_hcsoinn": Method("sema_hcsoinn", "sema"),
    "cllora_hcsoinn": Method("cllora_hcsoinn", "cllora"),
}
SHARED = ("__init__", "base", "task", "training", "linear_head", "plan")  # the files of models/ that are no method
PUBLISHED_NAMES = {"simplecil_hc_soinn": "simplecil_hcsoinn"}
QUICK = {"backbone_type": TINY, "train_per_class": 8, "test_per_class": 4, "max_epochs": 1}
QUICK_SIZE = 96  # pixels, or the nearest size that fits the patch


def unlisted_files() -> dict[str, Path]:
    """The files that a user has put in models/, by name."""
    files = {file.stem: file for folder in models.__path__ for file in sorted(Path(folder).glob("[!.]*.py"))}
    return {name: file for name, file in files.items() if name not in METHODS and name not in SHARED}


def method_names() -> list[str]:
    return [*METHODS, *unlisted_files()]


def method_name(keys: Mapping[str, Any]) -> str:
    """A name in lower case, or the absolute path of a file."""
    name = str(keys.get("model_name", ""))
    if code.is_python_file(name):
        return str(Path(name).expanduser().resolve())
    return PUBLISHED_NAMES.get(name.lower(), name.lower())


def find_method(name: str) -> Method:
    if name in METHODS:
        return METHODS[name]
    if code.is_python_file(name):
        if not Path(name).is_file():
            raise UserError(f"model_name: {name} is not a file")
        return Method(name, name)
    if name in unlisted_files():
        return Method(f"recipes.{name}" if find_spec(f"{models.__name__}.recipes.{name}") else name, name)
    fault, known = f"no method is called {name!r}" if name else "missing", method_names()
    raise UserError(f"model_name: {fault}{suggest(name, known) or f'; choose from {", ".join(known)}, or a .py file'}")


def quick(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keys scaled down for a trial on a CPU, and then overridden. A file of weights stays if it is ViT-Tiny's."""
    small = {**keys, **QUICK, "image_size": nearest_size(str(overrides.get("backbone_type", TINY)), QUICK_SIZE)}
    if keys.get("backbone_type") != TINY:
        small["backbone_weights"] = None
    return small | dict(overrides)


def make_settings(keys: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The settings of the method that the keys name, and the keys that have no effect."""
    name = method_name(keys)
    home = _import(find_method(name).settings)
    if not (isinstance(found := getattr(home, "Settings", None), type) and issubclass(found, Settings)):
        raise UserError(f"model_name: {home.__file__} defines no Settings that extend those of hcsoinn")
    settings, ignored = found.parse(with_earlier_defaults(keys) | {"model_name": name})
    if is_feature_file(settings.dataset) and settings.needs_vit:
        raise UserError(f"dataset: {name} trains on images, and {settings.dataset} holds features; use simplecil")
    return settings, ignored


def learner_class(settings: Settings) -> type[Learner]:
    return _learner_of(settings.model_name)


def code_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """Digests of the user's code behind `model_name` and `heads`. Comments and layout do not count."""
    files = {key: [*map(Path, paths)] for key, paths in code.named_files(config).items()}
    if own := unlisted_files().get(config.get("model_name", "")):
        files["model_name"] = [own]
    digests = {}
    for key, paths in files.items():
        sources = [each for path in paths for each in code.with_imports([path], path.parent, _unlisted_modules)]
        digests[key] = digest([ast.unparse(code.parse(each)) for each in sources])
    return digests


def _learner_of(name: str) -> type[Learner]:
    """A user's file that has no Learner wraps the method whose Settings it extends."""
    from hcsoinn.models.base import Learner

    method = find_method(name)
    home = _import(method.learner)
    if getattr(home, "Learner", Learner) is not Learner:
        return home.Learner
    wrapped = _import(method.settings).Settings.__base__.__module__.rpartition(".")[2]
    if wrapped == name or wrapped not in method_names():
        raise UserError(f"model_name: {home.__file__} defines no Learner")
    return _learner_of(wrapped)


def _unlisted_modules(name: str) -> list[Path]:
    """The user's files in models/ that a name such as `hcsoinn.models.mine.Settings` imports."""
    parts = name.split(".")
    if parts[1:2] != ["models"]:
        return []
    within = parts[3:4] if parts[2:3] == ["recipes"] else parts[2:3]
    files = [unlisted_files()[stem] for stem in within if stem in unlisted_files()]
    return [each for file in files for each in (file, file.parent / "recipes" / file.name)]


def _import(home: str) -> ModuleType:
    return code.import_file(home) if code.is_python_file(home) else import_module(f"{models.__name__}.{home}")
