"""Methods that lie in models/ are found by their names."""

import json
import sys

import pytest

from hcsoinn import models
from hcsoinn.models.engine.registry import learner_class, make_settings, method_names
from hcsoinn.utils.errors import UserError
from tests.helpers import ROOT, as_options, page

PAIR = "from hcsoinn.models import shared_adapter\nclass Settings(shared_adapter.Settings):\n use_hc_soinn: bool = True"
IMPORTS = "from hcsoinn.models.engine import settings\nfrom hcsoinn.models.base import Learner\n"


def test_a_file_in_models_is_found_by_its_name_and_its_edits_count(cli, tiny, small, tmp_path, monkeypatch):
    (code,), _ = page("adding-a-method.md")
    (tmp_path / "shared_adapter.py").write_text(code)
    (tmp_path / "shared_hcsoinn.py").write_text(PAIR)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    command = ("--config=demo", "--set=model_name=shared_hcsoinn", *as_options(tiny | small | {"rank": 8}))
    assert "| HC-SOINN " in cli(*command)[1]
    assert "already finished" in cli(*command)[1]
    (tmp_path / "shared_adapter.py").write_text(code + "\nUNUSED = 1\n")
    assert "Learning on" in cli(*command)[1]

    assert cli(*command, "--output=old")[0] == 0
    results = json.loads((path := tmp_path / "old/seed_1/results.json").read_text())
    del results["config"]["defaults_version"], results["digests"]["model_name"]  # as the first release wrote it
    results["config"] |= {"hcsoinn_refinement": "published", "hcsoinn_w_features": "mean_of_all"}
    path.write_text(json.dumps(results))
    assert "kept no digest of your method" in cli(*command, "--output=old")[1]
    (tmp_path / "shared_adapter.py").write_text(code)
    assert "differs in the content of model_name" in cli(*command, "--output=old")[2]
    for name in ("shared_adapter", "shared_hcsoinn"):
        del sys.modules[f"hcsoinn.models.{name}"]


@pytest.mark.parametrize(
    ("keys", "home"),
    [
        ({"model_name": "coda_hcsoinn"}, "coda_prompt"),
        ({"model_name": "aper_hcsoinn"}, "aper_adapter"),
        ({"model_name": "aper_ssf"}, "aper_ssf"),
        ({"model_name": "simplecil_knn"}, "simplecil"),
        ({"model_name": "sema", "use_hc_soinn": True}, "sema"),
        ({"model_name": "ease"}, "ease"),
        ({"model_name": "ease_hcsoinn"}, "ease"),
    ],
)
def test_a_method_without_a_learner_has_that_of_the_one_it_extends(keys, home):
    assert learner_class(make_settings(keys)[0]).__module__ == f"hcsoinn.models.{home}"


@pytest.mark.parametrize(
    ("name", "code", "lacking"),
    [
        ("no_keys", "class Learner: ...", "Settings"),
        ("no_learner", f"{IMPORTS}class Settings(settings.Settings): ...", "Learner"),
    ],
)
def test_half_a_method_is_refused_by_what_it_lacks(name, code, lacking, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    with pytest.raises(UserError, match=f"{name}.py defines no {lacking}"):
        learner_class(make_settings({"model_name": name})[0])


def test_any_baseline_takes_a_file_that_switches_the_plugin_on(tmp_path, monkeypatch):
    code = (ROOT / "models/coda_hcsoinn.py").read_text(encoding="utf-8")
    names = [name for name in method_names() if (ROOT / f"models/recipes/{name}.py").exists()]
    for name in names:
        (tmp_path / f"my_{name}_hcsoinn.py").write_text(code.replace("coda_prompt", name), encoding="utf-8")
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    found = [learner_class(make_settings({"model_name": f"my_{name}_hcsoinn"})[0]).__module__ for name in names]
    assert "aper_ssf" in names
    assert found == [f"hcsoinn.models.{name.removesuffix('_hcsoinn')}" for name in names]
