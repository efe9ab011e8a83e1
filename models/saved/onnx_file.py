"""What can be told of an ONNX file's path at once, before any library is loaded."""

import os
from importlib.util import find_spec
from pathlib import Path

from hcsoinn.utils.errors import UserError

PRODUCER = "hcsoinn"
SIGNATURE = bytes([0x12, len(PRODUCER)]) + PRODUCER.encode()  # the field producer_name, after two bytes of version


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def require(path: Path, *libraries: str) -> None:
    if missing := [name for name in libraries if find_spec(name) is None]:
        raise UserError(
            f"{path}: this needs {' and '.join(missing)}; install hcsoinn's extra, as with pip install '.[onnx]', "
            "on Python 3.14 (ONNX Runtime has no build for 3.15 yet)"
        )


def check_destination(path: Path) -> None:
    """An export replaces only an earlier export, or an empty file."""
    if not is_onnx(path):
        raise UserError(f"{path}: expected the name of a file, ending in .onnx")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"{path}: {path.parent} is no folder that can be written to")
    if path.exists() and not _is_replaceable(path):
        raise UserError(f"{path}: export did not write that file, so it is kept; choose another name")


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2 + len(SIGNATURE))
    return not start or start[2:] == SIGNATURE
