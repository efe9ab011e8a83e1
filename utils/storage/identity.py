"""What makes two runs the same experiment: the content of their data and code, and the settings that matter."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hcsoinn.utils.config.code import is_python_file
from hcsoinn.utils.config.defaults import stored_config
from hcsoinn.utils.data.names import NAMES

INCIDENTAL = ("seed", "device", "print_forget", "prefix", "record", "defaults_version", "backbone_weights")
CODE = METHOD_CODE, HEAD_CODE = "the content of model_name", "the content of heads"
WHITENED = ("hcsoinn_w_alpha", "hcsoinn_w_features", "star_anchors_per_class")
SWITCHED = {  # the keys that have no effect while their switch is off
    "use_hc_soinn": (
        *("use_paper_head", "use_whitening", "hcsoinn_alpha", "hcsoinn_max_proto_per_class", "hcsoinn_linkage"),
        *("hcsoinn_use_soinn_refinement", "hcsoinn_refinement", "hcsoinn_soinn_ad", "hcsoinn_soinn_max_iter"),
        *("hcsoinn_soinn_max_degree_for_removal", "hcsoinn_late_nodes", *WHITENED),
    ),
    "use_whitening": WHITENED,
    "use_feature_alignment": ("star_lambda", "star_anchors_per_class"),
    "use_hc_soinn_fc_fusion": (
        *("hc_soinn_fc_fusion_a", "hc_soinn_fc_fusion_b", "hc_soinn_fc_calib_temp", "hc_soinn_hc_calib_temp"),
    ),
    "use_knn": ("knn_metric", "knn_use_all", "knn_k"),
}


class Description(NamedTuple):
    """A run, as it is stored or as it is asked for."""

    config: Mapping[str, Any]
    digests: Mapping[str, Any]  # of the files that the config names, by key

    @property
    def defaults_version(self) -> int:
        return stored_config(self.config)["defaults_version"]

    @property
    def lacks_code_digest(self) -> bool:
        """The first release kept no digest of a user's method."""
        return "defaults_version" not in self.config and "model_name" not in self.digests

    def identity(self) -> dict[str, Any]:
        """A file counts by its content, and not by where it lies."""
        config = stored_config(self.config)
        idle = (
            ()
            if config.get("heads")
            else [key for switch, keys in SWITCHED.items() if not config.get(switch) for key in keys]
        )
        keys = {
            key: _without_folders(value)
            for key, value in config.items()
            if key not in INCIDENTAL and key not in idle and value is not None
        }
        if config.get("dataset") not in NAMES:
            keys.pop("dataset", None)
        if not config.get("use_kac"):
            keys.pop("kac_config", None)
        return keys | {f"the content of {key}": value for key, value in self.digests.items() if value is not None}

    def differences(self, stored: Description, ignored: Collection[str] = ()) -> list[str]:
        """The keys in which a stored run is another experiment."""
        if stored.lacks_code_digest:
            ignored = [*ignored, *CODE]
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
