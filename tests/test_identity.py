"""A run stays the same experiment when its files move or the defaults change, and not when its code or data do."""

import json
import shutil
from pathlib import Path

import pytest

from hcsoinn.backbone.names import IN21K, TINY
from hcsoinn.models.engine.registry import make_settings
from tests.helpers import ROOT, as_options, contents, outcome

DINO = "vit_small_patch14_dinov2.lvd142m"
RELEASED = ROOT / "tests/released-runs"
FINISHED = "has already finished"


def test_data_and_weights_may_move_and_idle_keys_change(config, small, pictures, cli, tmp_path):
    command = ("--config", config("simplecil"))
    assert cli(*command)[0] == 0
    moved = {
        "dataset": str(shutil.copytree(pictures, tmp_path / "renamed")),
        "backbone_weights": str(shutil.copy(small["backbone_weights"], tmp_path / "other.safetensors")),
    }
    assert FINISHED in cli(*command, *as_options(moved | {"knn_metric": "cosine", "print_forget": True}))[1]
    assert FINISHED not in cli(*command, "--set=prefix=again")[1]
    assert FINISHED not in cli(*command, "--set=hcsoinn_alpha=0.1")[1]


@pytest.fixture
def released(tmp_path, small):
    """The command of the two runs that the first release left in logs/: seed 1 finished, and seed 2 stopped."""
    shutil.copytree(RELEASED / "logs", tmp_path / "logs")
    return "--config", RELEASED / "config.json", f"--set=dataset={shutil.copy(RELEASED / 'blobs.npz', tmp_path)}"


def test_a_run_of_the_first_release_keeps_its_defaults(released, cli, tmp_path):
    (output,) = (path.parent for path in tmp_path.glob("logs/**/seed_1"))
    before = contents(output / "seed_1")
    status, said, _ = cli(*released, "--resume", "--set=seed=[1,2,3]")
    assert status == 0
    assert f"Seed 1 {FINISHED}" in said and "Resuming after task 1 of 2" in said and "hcsoinn_refinement" in said
    assert contents(output / "seed_1") == before
    configs = [json.loads(path.read_text())["config"] for path in tmp_path.rglob("results.json")]
    assert [config["hcsoinn_refinement"] for config in configs] == ["published"] * 3
    assert FINISHED in cli(*released, "--output", output)[1]
    assert "|     3 |" in cli("report", "logs")[1]  # one experiment of three seeds


@pytest.mark.parametrize("option", ["--set=hcsoinn_refinement=guarded", "--force"])
def test_todays_defaults_are_another_experiment(option, released, cli, tmp_path):
    before = contents(tmp_path / "logs")
    assert "Learning on" in cli(*released, option)[1]
    assert before.items() < contents(tmp_path / "logs").items()


def test_a_choice_of_today_is_not_taken_for_an_earlier_default(config, cli):
    command = ("--config", config("simplecil"))
    cli(*command, "--set=hcsoinn_refinement=published", "--set=hcsoinn_w_features=mean_of_all")
    assert "Learning on" in cli(*command)[1]


def test_force_replaces_only_the_same_experiment(config, cli, refusal, learn, pictures, tmp_path):
    command = ("--config", config("simplecil"), "--output=out")
    cli(*command)
    first = outcome("out")
    Path("out/seed_1/notes.txt").write_text("mine")
    assert cli(*command, "--force")[1].count("Learning on") == 3
    assert (outcome("out"), Path("out/seed_1/notes.txt").read_text()) == (first, "mine")
    learn("out/seed_1/model", pictures / "test")
    before = contents(tmp_path)
    assert "another experiment" in refusal(*command, "--force", "--set=increment=1")
    assert "changed since its run" in refusal(*command, "--force")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "pilot"),
        ({"backbone_type": IN21K, "dataset": "cub"}, "pilot"),
        ({"dataset": "digits"}, "backbone"),
        ({"backbone_type": DINO}, "backbone"),
        ({"backbone_type": TINY}, "backbone"),
        ({"backbone_type": DINO, "defaults_version": 1}, "pilot"),
    ],
)
def test_pilots_preprocessing_is_for_its_own_weights_on_its_own_data(keys, expected):
    assert make_settings({"model_name": "simplecil", **keys})[0].preprocessing == expected


@pytest.mark.parametrize(
    ("backbone", "size", "marked"),
    [(DINO, 224, False), (DINO, 112, True), (TINY, 384, False), (TINY, 96, True), ("test_vit.r160_in1k", 160, False)],
)
def test_an_image_size_in_ordinary_use_is_not_scaled_down(backbone, size, marked):
    settings, _ = make_settings({"model_name": "simplecil", "backbone_type": backbone, "image_size": size})
    assert bool(settings.scaled_down) == marked
