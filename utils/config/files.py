"""Reading a config: the file, the files that it extends, and `--set`."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hcsoinn.utils.errors import UserError, one_line, suggest

SHIPPED = Path(__file__).resolve().parents[2] / "exps"
MAX_BYTES = 1 << 20
MAX_DEPTH = 16  # of lists and objects within a value, and of files that extend each other


def read_config(name: str) -> dict[str, Any]:
    """The keys of a config, given as a path or as the name of a shipped one, such as `demo`."""
    return _read(_locate(name, Path()), ())


def read_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs. A value is JSON where it can be, and text otherwise."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not key or not equals:
            raise UserError(f"--set {one_line(assignment, 80)}: expected KEY=VALUE")
        try:
            overrides[key] = json.loads(value)
        except ValueError:
            overrides[key] = value
        except RecursionError:
            raise _too_deep(f"--set {key}") from None
        check_depth(overrides[key], f"--set {key}")
    return overrides


def check_depth(value: Any, where: str, depth: int = 0) -> None:
    """Whatever copies, compares or prints a value recurses into it."""
    if isinstance(value, dict | list | tuple):
        if depth == MAX_DEPTH:
            raise _too_deep(where)
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, where, depth + 1)


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: nested more than {MAX_DEPTH} deep")


def _locate(name: str, folder: Path) -> Path:
    if (folder / name).is_file():
        return folder / name
    shipped = {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in SHIPPED.rglob("*.json")}
    short = name.removeprefix("exps/").removesuffix(".json")
    if short not in shipped:
        raise UserError(f"{folder / name}: no such config file, and no shipped one{suggest(short, shipped)}")
    return shipped[short]


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path}: extends itself")
    if len(children) > MAX_DEPTH:
        raise UserError(f"{children[0]}: extends a chain of more than {MAX_DEPTH} files")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: larger than {MAX_BYTES >> 20} MiB, so not a config")
    try:
        keys = json.loads(path.read_bytes(), object_pairs_hook=_once_each)
    except RecursionError:
        raise _too_deep(f"{path}: not valid JSON") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; a config is JSON, saved as UTF-8") from None
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(keys, dict):
        raise UserError(f"{path}: a config is one JSON object, {{...}}")
    for key, value in keys.items():
        check_depth(value, f"{path}: {key}")
    parent = keys.pop("extends", None)
    if parent is None:
        return keys
    if not isinstance(parent, str):
        raise UserError(f"{path}: extends: expected the name of one file, got {one_line(json.dumps(parent), 80)}")
    return _read(_locate(parent, path.parent), (*children, path.resolve())) | keys


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)
