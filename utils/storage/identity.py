"""What makes two runs the same experiment: the content of their data and code, and the settings that matter."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hcsoinn.utils.config.code import is_python_file
from hcsoinn.utils.config.defaults import stored_config
from hcsoinn.utils.data.names import NAMES

INCIDENTAL = ("seed", "device", "print_forget", "prefix", "record", "defaults_version", "backbone_weights")
CODE = ("the content of model_name", "the content of heads")
# The beginnings of the keys that have no effect while their switch is off.
SWITCHED = {
    "use_hc_soinn": ("hcsoinn_", "use_paper_head", "use_whitening"),
    "use_whitening": ("hcsoinn_w_", "star_anchors_per_class"),
    "use_feature_alignment": ("star_",),
    "use_hc_soinn_fc_fusion": ("hc_soinn_",),
    "use_knn": ("knn_",),
}


class Description(NamedTuple):
    """A run, as it is stored or as it is asked for."""

    config: Mapping[str, Any]
    digests: Mapping[str, Any]  # of the files that the config names, by key

    @property
    def defaults_version(self) -> int:
        return stored_config(self.config)["defaults_version"]

    def identity(self) -> dict[str, Any]:
        """A file counts by its content, and not by where it lies."""
        config = stored_config(self.config)
        idle = () if config.get("heads") else [keys for switch, keys in SWITCHED.items() if not config.get(switch)]
        keys = {
            key: _without_folders(value)
            for key, value in config.items()
            if key not in INCIDENTAL and value is not None and not any(map(key.startswith, idle))
        }
        if config.get("dataset") not in NAMES:
            keys.pop("dataset", None)
        if not config.get("use_kac"):
            keys.pop("kac_config", None)
        return keys | {f"the content of {key}": value for key, value in self.digests.items() if value is not None}

    def differences(self, stored: Description, ignored: Collection[str] = ()) -> list[str]:
        """The keys in which a stored run is another experiment."""
        if "defaults_version" not in stored.config:
            ignored = [*ignored, *CODE]  # the first release kept no digest of a user's code
        return [key for key in differences(self.identity(), stored.identity()) if key not in ignored]


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The keys whose values differ."""
    return [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_without_folders, value)]
    if isinstance(value, dict) and "type" in value:
        return {**value, "type": _without_folders(value["type"])}
    return Path(value).name if is_python_file(value) else value
