"""A user's own Python files, which a config names as its method or as a head."""

import ast
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from hcsoinn.utils.errors import UserError
from hcsoinn.utils.storage.files import digest, file_digest

_IMPORTED: list[str] = []  # the modules that the last file imported from its own folder


def is_python_file(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(".py")


def existing_file(name: str) -> str:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is not a file")
    return str(path.resolve())


def import_file(path: str) -> ModuleType:
    """Run a file as a module, once for each content that it has. As in a script, it can import the files beside it."""
    file = Path(path)
    own = with_imports([file], file.parent)
    name = f"hcsoinn_user_{digest([path, *map(file_digest, own)])}"
    if name in sys.modules:
        return sys.modules[name]
    for earlier in _IMPORTED:  # another file's neighbours may have the same names
        sys.modules.pop(earlier, None)
    spec: Any = spec_from_file_location(name, path)
    sys.modules[name] = module = module_from_spec(spec)
    known = set(sys.modules)
    sys.path.insert(0, folder := str(file.parent))
    try:
        # Not through the loader, whose cache misses an edit that keeps the file's size and second.
        exec(compile(parse(file), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)  # for imports within functions; at the end, it takes no library's place
        beside = {each.relative_to(folder).parts[0].removesuffix(".py") for each in own if each.is_relative_to(folder)}
        _IMPORTED[:] = [new for new in sys.modules.keys() - known if new.partition(".")[0] in beside]
    return module


def with_imports(files: Iterable[Path], folder: Path, find: Callable[[str], list[Path]] | None = None) -> list[Path]:
    """The files, and those under the folder that they import, at any depth. `find` gives more for a name in hcsoinn."""
    found = list(files)
    for file in found:  # which grows
        for level, name in _imports(parse(file)):
            parts = name.split(".")
            if parts[0] == "hcsoinn" and not level:
                candidates = find(name) if find else []
            else:
                start = file.parents[level - 1] if level else folder
                paths = [start.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
                candidates = [
                    each for path in paths for each in (path / "__init__.py", path.parent / f"{path.name}.py")
                ]
            found += [each for each in candidates if each not in found and each.is_file()]
    return found


def parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Every dotted name that the imports of a file could mean as a module, with its number of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)


def named_files(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """The Python files in a config, by the key that names them."""
    heads = config.get("heads") or []
    items = heads if isinstance(heads, list) else [heads]
    types = [item.get("type") if isinstance(item, dict) else item for item in items]
    files = {"model_name": [config.get("model_name")], "heads": types}
    return {key: paths for key, names in files.items() if (paths := [str(n) for n in names if is_python_file(n)])}


def check_named_again(config: Mapping[str, Any], given: Mapping[str, Any], owner: Path) -> None:
    """A saved config may come from anyone, so a file that it names runs only if the user gives the key again."""
    if missing := [key for key in named_files(config) if key not in given]:
        values = {key: config[key] if isinstance(config[key], str) else json.dumps(config[key]) for key in missing}
        options = " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in values.items())
        raise UserError(
            f"{owner} names Python files, which run only if you give them again; if you trust them: {options}"
        )
