"""Imports point one way."""

import ast
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

LAYERS = ["main", "trainer", "models", "backbone", "convs", "utils"]


def imported_names(node, package):
    """The dotted names that a statement or call imports. A computed name counts as far as its text is fixed."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(("import_module", "__import__")):
        name = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
        return [resolve_name(name.value, package)] if isinstance(name, ast.Constant) else []
    return []


def layers_imported(source, package):
    names = [name for node in ast.walk(ast.parse(source)) for name in imported_names(node, package)]
    # In a checkout a layer can also be reached by its bare name.
    layers = {name.removeprefix("hcsoinn.").partition(".")[0] for name in names} & set(LAYERS)
    # The package's own names, such as `hcsoinn.load`, come from the layers, so they are above them all.
    own = {name.split(".")[1] for name in names if name.startswith("hcsoinn.")} - {*LAYERS, "__version__"}
    return layers | {"main"} if own else layers


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_no_layer_imports_one_above_it(layer):
    allowed, seen = set(LAYERS[LAYERS.index(layer) :]), set()
    for file in [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]:
        package = ".".join(["hcsoinn", *file.relative_to(ROOT).parent.parts])
        seen |= layers_imported(file.read_text(encoding="utf-8"), package)
        assert seen <= allowed, file
    assert "utils" in seen


@pytest.mark.parametrize(
    "source",
    [
        "import hcsoinn.models.base",
        "import os, hcsoinn.models.base as base",
        "from hcsoinn.models.base import Learner",
        "from hcsoinn import (\n    __version__,\n    models,\n)",
        "from ...models import base",
        "from ... import models",
        "from models.base import Learner",
        "def late():\n    if True: import hcsoinn.models",
        "importlib.import_module('hcsoinn.models.base')",
        "import_module(f'hcsoinn.models.{name}')",
        "__import__('hcsoinn.models')",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert layers_imported(source, "hcsoinn.utils.data") == {"models"}


def test_the_packages_own_names_are_above_every_layer():
    assert layers_imported("from hcsoinn import load", "hcsoinn.utils") == {"main"}
