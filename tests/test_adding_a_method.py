"""The manual's one-file method runs by the manual's command, and gets every head."""

import json
import re
import shlex
import sys

from hcsoinn import models
from tests.helpers import ROOT


def test_the_example_gets_hcsoinn_and_star(cli, tiny, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    (code,), (command,) = (re.findall(f"```{language}\n(.*?)```", page, re.DOTALL) for language in ("python", "sh"))
    (tmp_path / "shared_adapter.py").write_text(code)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    small = [f"--set={key}={json.dumps(value)}" for key, value in (tiny | {"rank": 8}).items()]

    status, _, error = cli(*shlex.split(command)[2:], *small, "--output", "run")
    sys.modules.pop("hcsoinn.models.shared_adapter", None)

    assert status == 0, error
    heads = json.loads((tmp_path / "run/seed_1/results.json").read_text())["heads"]
    assert list(heads) == ["FC", "NCM", "HC-SOINN", "HC-SOINN+STAR", "HC-SOINN-W", "HC-SOINN-W+STAR"]
    assert heads["HC-SOINN+STAR"]["last"] > 80
    assert heads["HC-SOINN+STAR"]["stored_images"] > 0
