"""Class-incremental learning on pre-trained vision models, with HC-SOINN and STAR.

In a checkout this file makes the folders beside it the package `hcsoinn`; a wheel installs it as `__init__.py`.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__path__ = [os.path.dirname(os.path.abspath(__file__))]
__version__ = "0.2.0"
__all__ = ["HCSOINN", "STAR", "UserError", "create", "load"]

if TYPE_CHECKING:
    from hcsoinn.models.saved.opening import create, load
    from hcsoinn.utils.errors import UserError
    from hcsoinn.utils.hcsoinn import HCSOINN
    from hcsoinn.utils.star import STAR

_HOMES = {
    "HCSOINN": "hcsoinn.utils.hcsoinn",
    "STAR": "hcsoinn.utils.star",
    "UserError": "hcsoinn.utils.errors",
    "create": "hcsoinn.models.saved.opening",
    "load": "hcsoinn.models.saved.opening",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `--help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'hcsoinn' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
