"""A user's own Python files, which a config names as its method or as a head."""

import ast
import sys
from collections.abc import Iterator, Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from hcsoinn.utils.errors import UserError
from hcsoinn.utils.storage.files import digest, file_digest


def is_python_file(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(".py")


def existing_file(name: str) -> str:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is not a file")
    return str(path.resolve())


def import_file(path: str) -> ModuleType:
    """Run a file as a module, once for each content that it has. It may import the files beside it."""
    name = f"hcsoinn_user_{digest([path, file_digest(path)])}"
    if name not in sys.modules:
        spec: Any = spec_from_file_location(name, path)
        if (folder := str(Path(path).parent)) not in sys.path:
            sys.path.append(folder)  # at the end, so that no file there takes a library's place
        sys.modules[name] = module = module_from_spec(spec)
        try:
            # Not through the loader, whose cache misses an edit that keeps the file's size and second.
            exec(compile(parse(Path(path)), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None


def imported_names(tree: ast.Module) -> Iterator[str]:
    """Every dotted name that the imports of a file could mean as a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from filter(None, [node.module])
            yield from (".".join(filter(None, [node.module, alias.name])) for alias in node.names)


def named_files(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """The Python files in a config, by the key that names them."""
    heads = config.get("heads") or []
    items = heads if isinstance(heads, list) else [heads]
    types = [item.get("type") if isinstance(item, dict) else item for item in items]
    files = {"model_name": [config.get("model_name")], "heads": types}
    return {key: paths for key, names in files.items() if (paths := [str(n) for n in names if is_python_file(n)])}


def check_named_again(config: Mapping[str, Any], given: Mapping[str, Any], owner: Path) -> None:
    """A saved config may come from anyone, so a file that it names runs only if the user gives the key again."""
    for key, paths in named_files(config).items():
        if key not in given:
            raise UserError(
                f"{owner} was made with the Python file {paths[0]}, and a file is run only if you name it: "
                f"give {key} again, with --set {key}=… or in changes"
            )
