"""A user's head or method is one file, anywhere. The manual's examples run by the manual's commands."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from hcsoinn import load
from hcsoinn.utils.errors import UserError
from tests.helpers import as_options, outcome, page

((METHOD,), METHOD_COMMANDS), ((HEAD, SHIFTED), HEAD_COMMANDS) = page("adding-a-method.md"), page("adding-a-head.md")
COSINE = """
from hcsoinn.utils.classifiers.ncm import NCM

class Head(NCM):
    def partial_fit(self, features, labels):
        super().partial_fit(features, labels)
        features.zero_()
"""


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    for name, code in {"shared_adapter": METHOD, "euclidean": HEAD, "shifted": SHIFTED, "cosine": COSINE}.items():
        Path(f"{name}.py").write_text(code)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("euclidean", None)


def follow(commands, cli, keys):
    """Run a page's commands at a small scale, and give their outputs."""
    outcomes = [cli(*words, *(as_options(keys) if "--config" in words else [])) for words in commands]
    assert [(status, error) for status, _, error in outcomes] == [(0, "")] * len(commands), outcomes
    return [output for _, output, _ in outcomes]


def test_the_manuals_method(cli, tiny, small):
    checked, ran = follow(METHOD_COMMANDS, cli, tiny | small)
    assert checked.count("ok  ") == 9
    assert all(f"| {name} " in ran for name in ("FC", "NCM", "HC-SOINN", "HC-SOINN+STAR", "HC-SOINN-W+STAR"))
    assert len(METHOD.splitlines()) <= 60


def test_the_manuals_heads(cli, tiny, small):
    outputs = follow(HEAD_COMMANDS, cli, tiny | small)
    assert "| euclidean " in outputs[1] and "| L1 " in outputs[2] and "| shifted " in outputs[4]
    assert len(HEAD.splitlines()) <= 20


@pytest.mark.parametrize("name", ["coda_prompt", "aper_adapter", "cllora"])
def test_a_users_class_means_are_ours(name, config, cli, photographs):
    keys = {"dataset": str(photographs), "max_classes": 6, "train_per_class": 4}
    assert cli("--config", config(name, heads=["cosine.py", "NCM"], **keys), "--output=run")[0] == 0
    heads = outcome("run")["heads"]
    assert heads["cosine"] == heads["NCM"]


def test_an_edit_is_never_answered_with_the_old_figures(config, cli, refusal, tmp_path):
    command = ("--config", config("shared_adapter.py", heads=["shifted.py"]))
    for where in ((), ("--output=out",)):
        assert cli(*command, *where)[0] == 0
    Path("shared_adapter.py").write_text(f"# A remark.\n{METHOD}")
    Path("elsewhere").mkdir()
    moved = shutil.copy("shared_adapter.py", "elsewhere")
    assert "already finished" in cli(*command, f"--set=model_name={moved}")[1]

    assert cli("rescore", "out", "--output=again", "--set=heads=euclidean.py")[0] == 0
    Path("euclidean.py").write_text(HEAD.replace("-torch.cdist", "+torch.cdist"))  # which shifted.py imports
    assert "differs in the content of heads; add --force" in refusal(*command, "--output=out")
    assert outcome("again")["heads"]["euclidean"]["last"] > 80
    assert cli("rescore", "out", "--output=again", "--set=heads=euclidean.py")[0] == 0
    assert outcome("again")["heads"]["euclidean"]["last"] < 20

    Path("euclidean.py").write_text(HEAD)
    Path("shared_adapter.py").write_text(METHOD.replace("rank: PositiveInt = 16", "rank: PositiveInt = 8 + 8"))
    assert "Learning on" in cli(*command)[1]
    assert "differs in the content of model_name" in refusal(*command, "--output=out")
    assert "Learning on" in cli(*command, "--output=out", "--force")[1]


def test_a_file_that_a_run_names_is_run_only_if_the_user_names_it_too(config, cli, refusal, queries):
    heads = ["shifted.py", "euclidean.py"]
    assert cli("--config", config("shared_adapter.py", heads=heads), "--output=run")[0] == 0
    model = load("run/seed_1/model", changes={"model_name": "shared_adapter.py", "heads": heads})
    assert model.predict(queries[-3:]) == ["class-005"] * 3
    for name in ("shared_adapter.py", *heads):
        Path(name).write_text("open('ran', 'w')")
    with pytest.raises(UserError, match="give model_name again"):
        load("run/seed_1/model")
    assert "give heads again" in refusal("rescore", "run", "--output=again")
    assert cli("rescore", "run", "--output=again", "--set=heads=NCM")[0] == cli("report", "run")[0] == 0
    assert not Path("ran").exists()


def test_a_head_with_no_state_resumes_from_the_record(config, stopped, cli, refusal):
    command = ("--config", config("coda_prompt", heads=["euclidean.py", "shifted.py", "NCM"]))
    stopped(*command, "--output=broken")
    assert cli(*command, "--output=broken", "--resume")[0] == cli(*command, "--output=whole")[0] == 0
    assert outcome("broken") == outcome("whole")
    stopped(*command, "--output=bare", "--set=record=false")
    assert "euclidean has no state" in refusal(*command, "--output=bare", "--set=record=false", "--resume")


def test_a_method_that_extends_ease_scores_nodes_as_ease_does(config, cli, photographs):
    Path("mine.py").write_text(
        "from hcsoinn.models import ease\nSettings = ease.Settings\nclass Learner(ease.Learner): ..."
    )
    keys = {"dataset": str(photographs), "max_classes": 6, "train_per_class": 4, "init_lr": 0.5, "alpha": 3.0}
    for name in ("mine.py", "ease_hcsoinn"):
        assert cli("--config", config(name, **keys), f"--output={name}.run")[0] == 0
    assert outcome("mine.py.run")["heads"] == outcome("ease_hcsoinn.run")["heads"]


@pytest.mark.parametrize(
    ("code", "old", "new", "failed"),
    [
        (METHOD, "return self.segments", "return []", "`fit` returns"),
        (METHOD, "*self.fc.parameters()]", "*self.fc.parameters(), self.backbone.model.cls_token]", "The backbone"),
        (METHOD, "hooks)[:, None]", "hooks)[:, None] * len(batch.images) ** 0.5", "An image's scores"),
        (METHOD, "        plan =", "        task.embed(task.ids - task.ids[0], [0])\n        plan =", "A task reads"),
        (METHOD, "batch, task)", "batch, task, self.fc.bias.sum() * __import__('random').random())", "A seed"),
        (HEAD, "-torch.cdist", "torch.cdist", "Classes of flat"),
        (SHIFTED, 'state["means"]', 'state["means"].round()', "What is saved"),
    ],
    ids=lambda value: value[:12],
)
def test_check_finds_what_is_wrong(code, old, new, failed, cli, small):
    assert old in code
    Path("broken.py").write_text(code.replace(old, new))
    weights = shutil.copy(small["backbone_weights"], "own.safetensors")  # the checks share a backbone by its file
    options = as_options(small | {"backbone_weights": weights}) if code is METHOD else []
    status, output, _ = cli("check", "broken.py", *options)
    assert status == 1
    assert f"FAILED  {failed}" in output


@pytest.mark.parametrize(
    ("code", "options", "words"),
    [
        ("class Head:\n  def partial_fit(:", {}, "broken.py, line 2"),
        ("class Head: ...", {}, "with the method partial_fit"),
        (HEAD, {"q": 1}, "unexpected keyword argument 'q'"),
        (HEAD.replace("self.p)", "self.p).T"), {}, "gave the shape [2, 6], and not [6, 2]"),
        (HEAD.replace("self.p)", "self.p).sqrt() * torch.nan"), {}, "gave NaN"),
        (SHIFTED.replace('"means":', "0:"), {}, "only text can be a key"),
    ],
    ids=range(6),
)
def test_a_head_that_does_not_fit_is_refused_in_one_line(code, options, words, config, refusal):
    Path("broken.py").write_text(code)
    heads = json.dumps({"type": "broken.py", **options})
    assert words in refusal("--config", config("simplecil"), f"--set=heads={heads}")
