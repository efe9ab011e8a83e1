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
    assert "differs in the content of heads; use rescore" in refusal(*command, "--output=out")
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
    with pytest.raises(UserError, match=r"--set model_name=.*--set .heads="):
        load("run/seed_1/model")
    assert "give them again" in refusal("rescore", "run", "--output=again")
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


def test_each_head_has_the_packages_of_its_own_folder_and_their_edits_count(config, cli):
    def write(version, sign):
        Path(version, "utils").mkdir(parents=True, exist_ok=True)
        Path(version, "utils/maths.py").write_text("from utils.constants import SIGN")
        Path(version, "utils/constants.py").write_text(f"SIGN = {sign}")
        Path(version, f"{version}.py").write_text(
            "from utils.maths import SIGN\n" + HEAD.replace("-torch", "SIGN * torch")
        )
        Path(version, "utils/__init__.py").touch()

    write("right", "-1")
    write("wrong", "1")
    command = ("--config", config("simplecil", heads=["right/right.py", "wrong/wrong.py"]))
    assert "right 100.00, wrong 0.00" in cli(*command)[1]
    write("wrong", "-1.0")
    assert "right 100.00, wrong 100.00" in cli(*command)[1]


def test_a_run_goes_on_after_its_head_is_mended(config, cli, capsys):
    command = ("--config", config("coda_prompt", heads=["NCM", "euclidean.py"]), "--resume")
    Path("euclidean.py").write_text(HEAD.replace("-torch.cdist", "1 / (len(self.means) - 6) * -torch.cdist"))
    with pytest.raises(ZeroDivisionError):
        cli(*command, "--output=broken")
    capsys.readouterr()
    Path("euclidean.py").write_text(HEAD)
    assert cli(*command, "--output=broken")[1].count("Learning on") == 1
    assert cli(*command, "--output=whole")[0] == 0
    assert outcome("broken") == outcome("whole")


def test_a_head_that_draws_random_numbers_rescores_alike(config, cli):
    Path("noisy.py").write_text(HEAD.replace("-torch.cdist(features,", "-torch.cdist(torch.randn_like(features),"))
    assert cli("--config", config("simplecil", heads=["noisy.py"], seed=[1, 2], shuffle=False), "--output=run")[0] == 0
    assert cli("rescore", "run", "--output=again", "--set=heads=noisy.py")[0] == 0
    other_seed = json.loads(Path("run/seed_2/results.json").read_text())
    assert outcome("again")["heads"] == outcome("run")["heads"] != other_seed["heads"]


def test_a_forced_run_that_fails_leaves_the_finished_one(config, cli, refusal):
    command = ("--config", config("shared_adapter.py"), "--output=out")
    assert cli(*command)[0] == 0
    finished = Path("out/seed_1/results.json").read_bytes()
    Path("shared_adapter.py").write_text(METHOD.replace("return self.segments", "pass"))
    assert "`fit` must return the segments" in refusal(*command, "--force")
    assert Path("out/seed_1/replaced/results.json").read_bytes() == finished
    Path("shared_adapter.py").write_text(METHOD)
    assert cli(*command, "--force")[0] == 0
    assert not Path("out/seed_1/replaced").exists()


def test_a_moving_average_is_resumed_and_a_users_key_always_counts(config, cli, small):
    start, objective = "\n\n    def grow", "-> Step:\n"
    code = METHOD.replace(start, f"\n        self.mean = nn.Parameter(self.adapters[0].up.bias.data.clone()){start}")
    code = code.replace(objective, f"{objective}            self.mean.data.lerp_(self.adapters[0].up.bias.data, 0.1)\n")
    Path("average.py").write_text(code.replace("rank", "knn_rank"))
    assert "lerp_" in code and cli("check", "average.py", *as_options(small))[0] == 0
    for rank in (2, 3):
        assert "Learning on" in cli("--config", config("average.py", knn_rank=rank))[1]
