"""What `learn` makes of a config's keys. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any

from hcsoinn.models.engine.registry import make_settings
from hcsoinn.models.engine.settings import Settings
from hcsoinn.utils.data.names import NO_DATASET

FROZEN = {  # the method where none is named
    "model_name": "simplecil",
    **dict.fromkeys(("use_hc_soinn", "use_whitening"), True),
    **dict.fromkeys(("eval_fc", "use_ncm", "use_paper_head"), False),
}
STREAM_KEYS = ("dataset", "init_cls", "increment", "shuffle", "max_classes", "train_per_class", "test_per_class")


def model_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that cut a data set into tasks: here each call is a task."""
    return {key: value for key, value in keys.items() if key not in STREAM_KEYS}


def new_settings(keys: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The settings of a new model, and the keys of its method that have no effect."""
    return make_settings(({} if "model_name" in keys else FROZEN) | model_keys(keys) | {"dataset": NO_DATASET})
