"""The settings of a user's model, from the keys that the user gives and those that were saved. No torch is imported."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hcsoinn.models.engine.registry import make_settings, method_name
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.recipes.rehearsal import MemorySettings
from hcsoinn.utils.config.code import check_named_again, named_files
from hcsoinn.utils.config.defaults import stored_config
from hcsoinn.utils.config.files import read_config
from hcsoinn.utils.data.names import NO_DATASET
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.storage.identity import differences

if TYPE_CHECKING:
    from hcsoinn.utils.storage.model_folder import Manifest

FROZEN = {  # the method where none is named
    "model_name": "simplecil",
    **dict.fromkeys(("use_hc_soinn", "use_whitening"), True),
    **dict.fromkeys(("eval_fc", "use_ncm", "use_paper_head"), False),
}
# These cut a data set into tasks, whereas here each call is a task.
STREAM_KEYS = ("dataset", "init_cls", "increment", "shuffle", "max_classes", "train_per_class", "test_per_class")
MOVABLE = ("backbone_weights", "precision", "device")  # the keys that may change with the machine
STORING_HEADS = ("HC-SOINN+STAR", "HC-SOINN-W+STAR", "KNN-upperbound")
WITHOUT_IMAGES = {"use_feature_alignment": False, "knn_upperbound": False}  # the switches of those heads


@dataclass(frozen=True)
class Request:
    """What the user asks for: the keys of a config file, and those given one by one, which take precedence."""

    config: Mapping[str, Any]
    overrides: Mapping[str, Any]
    keep_images: bool = False

    @classmethod
    def of(cls, config: str | os.PathLike | None, overrides: Mapping[str, Any], keep_images: bool = False) -> Self:
        keys = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in overrides.items()}
        return cls(read_config(os.fspath(config)) if config else {}, keys, keep_images)

    def new_settings(self) -> tuple[Settings, list[str]]:
        """The settings of a new model, and the keys that have no effect."""
        keys = self._keys(self.keep_images)
        settings, ignored = make_settings(({} if "model_name" in keys else FROZEN) | keys | {"dataset": NO_DATASET})
        storing = [spec.name for spec in settings.head_specs() if spec.type in STORING_HEADS]
        if isinstance(settings, MemorySettings):
            storing.insert(0, settings.model_name)
        if storing and not self.keep_images:
            raise needs_images(storing[0])
        return settings, self._stream_keys() + ignored

    def saved_settings(self, folder: Path, manifest: Manifest) -> tuple[Settings, list[str]]:
        """Those of a saved model of images. The user's keys may repeat them, or be movable."""
        config = stored_config(manifest.config)
        keys = self._keys(self.keep_images or manifest.holds_images or not self.config)
        check_named_again(config, keys, folder)
        weights = config.get("backbone_weights")
        if weights and not str(weights).endswith(".safetensors") and "backbone_weights" not in keys:
            raise UserError(
                f"{folder} names the weights {weights}, and only safetensors are opened on a model's word; "
                "if you trust the file, name it yourself, with --set backbone_weights=FILE or in changes"
            )
        if manifest.preprocessing is None:
            raise UserError(f"{folder} was learned from a feature file, so it has no backbone to read images with")
        own_code = {key: keys[key] for key in named_files(config)}  # the files may have moved
        try:
            before = make_settings(config | own_code)[0].model_dump()
        except UserError as error:
            raise UserError(f"{folder / 'model.json'}: {error}") from None
        changed = ["model_name"]
        if method_name(config | keys) == before["model_name"]:
            settings, ignored = make_settings(config | keys)
            changed = differences(before, settings.model_dump() | {key: before[key] for key in MOVABLE})
        if changed:
            raise UserError(f"{folder} keeps the settings that it was made with; these differ in {first_few(changed)}")
        return settings, self._stream_keys() + ignored

    def heads_left_out(self) -> list[str]:
        """The config's heads that a new model does without, as they would store images."""
        if self.keep_images:
            return []
        specs = Request(self.config, self.overrides, keep_images=True).new_settings()[0].head_specs()
        return [spec.name for spec in specs if spec.type in STORING_HEADS]

    def _keys(self, may_store: bool) -> dict[str, Any]:
        """A config's heads that store images are left out. One that the user switches on by name is not."""
        keys = {**self.config, **({} if may_store else WITHOUT_IMAGES), **self.overrides}
        return {key: value for key, value in keys.items() if key not in STREAM_KEYS}

    def _stream_keys(self) -> list[str]:
        return [key for key in {**self.config, **self.overrides} if key in STREAM_KEYS]


def needs_images(who: str) -> UserError:
    return UserError(f"{who} stores training images in the model; allow that with --keep-images (keep_images=True)")
