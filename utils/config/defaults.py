"""Defaults that have changed. A run or a model keeps those that it was made with, and `defaults_version` names them.

Whoever changes a default, or adds a key whose default is not what the code did before, raises the version and gives
the earlier value here. Any other new key should default to None, which a config that lacks the key counts as.
"""

from collections.abc import Mapping
from typing import Any

from hcsoinn.utils.data.names import PILOT_SETS

DEFAULTS_VERSION = 2


def with_earlier_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, and for any that they leave out, the default of their version where today's differs."""
    if keys.get("defaults_version") != 1:
        return dict(keys)
    earlier = {"hcsoinn_refinement": "published", "hcsoinn_w_features": "mean_of_all", **keys}
    if keys.get("preprocessing") is None and str(keys.get("dataset", "cifar224")).lower() in PILOT_SETS:
        earlier["preprocessing"] = "pilot"
    return earlier


def stored_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a saved run or model, with the keys that have been added since."""
    return with_earlier_defaults({"defaults_version": 1, **config})
