"""Imports point one way."""

import re

import pytest

from tests.helpers import ROOT

LAYERS = ["main", "trainer", "models", "backbone", "convs", "utils"]


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_no_layer_imports_one_above_it(layer):
    files = [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]
    sources = "\n".join(file.read_text(encoding="utf-8") for file in files)
    imported = set(re.findall(r"^\s*(?:from|import) hcsoinn\.(\w+)", sources, re.MULTILINE))
    assert imported
    assert imported <= set(LAYERS[LAYERS.index(layer) :])
