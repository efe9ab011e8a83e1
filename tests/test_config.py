"""Configs: what is understood, and the one line for what is not."""

import json
import subprocess
import sys

import pytest

from hcsoinn import __version__
from hcsoinn.backbone.names import IN1K, IN21K, TINY
from hcsoinn.models.engine.registry import make_settings, method_names
from hcsoinn.utils.config.files import SHIPPED, read_config
from tests.helpers import ROOT, write_config


@pytest.fixture
def resolved(cli):
    def run(config, *options):
        status, output, error = cli("--config", config, "--dry-run", *options)
        assert status == 0, error
        return json.loads(output)

    return run


def test_the_coda_config_is_the_papers_experiment(resolved):
    config = resolved(ROOT / "exps/coda_hcsoinn.json")
    paper = {
        "dataset": "cifar224",
        "init_cls": 10,
        "increment": 10,
        "shuffle": False,
        "seed": [0],
        "backbone_type": "vit_base_patch16_224.augreg_in21k_ft_in1k",
        "preprocessing": "pilot",
        "tuned_epoch": 20,
        "batch_size": 128,
        "init_lr": 0.001,
        "optimizer": "adam",
        "prompt_param": [100, 8, 0],
        "hcsoinn_max_proto_per_class": 60,
        "hcsoinn_alpha": 0.5,
        "hcsoinn_soinn_ad": 20,
        "hcsoinn_soinn_max_iter": 1,
        "use_feature_alignment": True,
        "star_lambda": 0.999,
    }
    assert {key: config[key] for key in paper} == paper


@pytest.mark.parametrize("path", sorted(SHIPPED.rglob("*.json")), ids=lambda path: str(path.relative_to(SHIPPED)))
def test_a_shipped_config_loads_by_name_with_no_dead_key(path, resolved):
    assert resolved(path.relative_to(SHIPPED).with_suffix("")) == resolved(path)
    assert make_settings(read_config(str(path)))[1] == []


@pytest.mark.parametrize("name", method_names())
def test_one_key_swaps_the_method_and_the_resolved_config_is_a_config(name, resolved, tmp_path):
    config = resolved("coda_hcsoinn", "--set", f"model_name={name}")
    assert config["model_name"] == name
    assert config["use_hc_soinn"] == name.endswith("_hcsoinn")
    assert resolved(write_config(tmp_path / "again.json", config)) == config


def test_a_file_in_pilots_style_loads_with_one_notice(cli, tmp_path):
    keys = {
        "model_name": "CODA_Prompt",
        "dataset": "CUB",
        "prefix": " ",
        "device": ["0"],
        "seed": [7],
        "backbone_type": "vit_base_patch16_224_coda_prompt",
        "prompt_param": [100, 8.0, 0.0],
        "weight_decay": 0,
        "memory_size": 0,
        "drop": 0.0,
        "pretrained": True,
        "use_hc_soinn": True,
        "hcsoinn_max_iter": 3,
    }
    status, output, notice = cli("--config", write_config(tmp_path / "pilot.json", keys), "--dry-run")
    config = json.loads(output)
    assert status == 0
    assert notice == "These keys have no effect: memory_size, drop, pretrained\n"
    assert (config["model_name"], config["dataset"], config["backbone_type"]) == ("coda_prompt", "cub", IN1K)
    assert (config["hcsoinn_soinn_max_iter"], config["use_feature_alignment"]) == (3, False)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("seed=1993", [1993]),
        ("device=[0]", ["cuda:0"]),
        ("device=cpu", ["cpu"]),
        ('device=["-1"]', ["cpu"]),
        ("backbone_type=vit_base_patch16_224", IN1K),
        ("backbone_type=pretrained_vit_b16_224_in21k_adapter", IN21K),
        ("hcsoinn_max_proto_per_class=null", None),
        ("weight_decay=null", 5e-4),
    ],
)
def test_values_as_people_write_them(assignment, expected, resolved):
    assert resolved("coda_hcsoinn", "--set", assignment)[assignment.partition("=")[0]] == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, resolved, tmp_path):
    (tmp_path / "windows.json").write_text((SHIPPED / "demo.json").read_text(), encoding, newline="\r\n")
    assert resolved("windows.json") == resolved("demo")


def test_set_beats_quick_beats_the_file_beats_what_it_extends(resolved, tmp_path):
    (tmp_path / "sub").mkdir()
    write_config(tmp_path / "sub/parent.json", {"extends": "coda_hcsoinn", "init_lr": 0.5, "batch_size": 3})
    write_config(tmp_path / "sub/child.json", {"extends": "parent.json", "batch_size": 5, "max_epochs": 9})
    config = resolved("sub/child.json", "--quick", "--set", "train_per_class=2")
    keys = ("model_name", "init_lr", "batch_size", "max_epochs", "train_per_class", "backbone_type")
    assert [config[key] for key in keys] == ["coda_hcsoinn", 0.5, 5, 1, 2, TINY]


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("hcsoinn_alhpa=0.5", "unknown key 'hcsoinn_alhpa'; did you mean 'hcsoinn_alpha'?"),
        ("hcsoinn_alpha=5", "hcsoinn_alpha: input should be less than or equal to 1, got 5"),
        ("init_lr=NaN", "init_lr: input should be a finite number"),
        ("init_lr=Infinity", "init_lr: input should be a finite number"),
        ("hcsoinn_max_proto_per_class=0", "hcsoinn_max_proto_per_class: input should be greater than 0"),
        ("hcsoinn_linkage=avg", "hcsoinn_linkage: input should be 'average'"),
        ("star_lambda=0", "star_lambda: input should be greater than 0"),
        ("init_cls=ten", 'init_cls: input should be a valid integer, got "ten"'),
        ("increment=true", "increment: input should be a valid integer"),
        ("shuffle=no", "shuffle: input should be a valid boolean"),
        ("seed=[-1]", "seed[0]: input should be greater than or equal to 0"),
        ("prompt_param=[100,7,0]", "prompt_param[1]: input should be a multiple of 2"),
        ('kac_config={"grids":3}', "kac_config.grids"),
        ("device=gpu", "device: 'gpu' is not a device"),
        ("model_name=coda_promt", "did you mean 'coda_prompt'?"),
        ("model_name=base", "no method is called 'base'"),
        ("dataset=cifar244", "did you mean 'cifar224'?"),
        ("dataset=features.npz", "trains on images"),
        ("backbone_type=vit_tiny_patch16_224", "with their tag"),
        ("backbone_type=vit_tiny_patch16_224.augreg_in21", "did you mean"),
        ("pretrained=false", "pretrained: must be true"),
        ("use_hc_soinn=false", "use_feature_alignment: it builds on HC-SOINN"),
        ("init_cls", "expected KEY=VALUE"),
    ],
)
def test_a_bad_value_is_refused(assignment, words, refusal):
    assert words in refusal("--config", "coda_hcsoinn", "--set", assignment, "--dry-run")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"model_name": "simplecil"\n "seed": 1}', "line 2"),
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "one JSON object"),
        ('{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ('{"extends": "bad.json"}', "extends itself"),
        ('{"extends": 3}', "extends: expected"),
        ("{}", "model_name: missing"),
        (" " * 2**21, "larger than"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused(text, words, refusal, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    line = refusal("--config", "bad.json")
    assert "bad.json" in line
    assert words in line


def test_a_bad_command_line_is_refused(refusal):
    assert "did you mean 'demo'?" in refusal("--config", "demmo")
    assert "--config" in refusal()
    assert "--workers" in refusal("--config", "demo", "--workers", "-1")


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("--config demo --set star_lamda=1", 2, "did you mean 'star_lambda'?"),
        ("--config demo --set model_name=cllor", 2, "did you mean 'cllora'?"),
        ("--config demo --set device=tpu", 2, "is not a device"),
        ("--config demo --set dataset=features.npz", 2, "trains on images"),
        ("learn model photos --config ease_hcsoinn --set ffn_num=0", 2, "ffn_num"),
        ("learn . photos --set hcsoinn_w_alpha=2", 2, "hcsoinn_w_alpha"),
        ("embed digits out.npz --set precision=half", 2, "precision"),
        ("--config coda_hcsoinn --dry-run", 0, '"prompt_param"'),
    ],
)
def test_a_config_is_checked_without_torch(command, status, said, tmp_path):
    program = [sys.executable, "-X", "importtime", ROOT / "main.py", *command.split()]
    done = subprocess.run(program, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == status
    assert said in done.stdout + done.stderr
    assert "pydantic" in done.stderr
    assert "torch" not in done.stderr


def test_no_shipped_method_needs_torch_for_its_settings():
    shipped = {read_config(str(path))["model_name"] for path in (ROOT / "exps").glob("*.json")}
    program = (
        "import sys; from hcsoinn.models.engine.registry import make_settings;"
        "[make_settings({'model_name': name}) for name in sys.argv[1:]]; sys.exit('torch' in sys.modules)"
    )
    shipped |= {path.stem for path in (ROOT / "models/recipes").glob("*.py")} & {*method_names()}
    assert shipped >= {"aper_ssf", "ease_hcsoinn", "foster", "sema_hcsoinn"}
    assert subprocess.run([sys.executable, "-c", program, *shipped], cwd=ROOT).returncode == 0


def test_help_does_not_import_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", ROOT / "main.py", "--help"], capture_output=True)
    assert done.returncode == 0
    assert b"--dry-run" in done.stdout
    assert b"argparse" in done.stderr
    assert b"torch" not in done.stderr


def test_an_unknown_command_gets_the_list_of_commands(refusal):
    assert "the commands are rescore, check, learn" in refusal("lern", "model", "photos")


def test_the_version_is_printed(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"hcsoinn {__version__}\n"


@pytest.mark.parametrize("assignment", ["model_name=ease", "dataset=cub", "use_hc_soinn=true", "seed=3"])
def test_embed_refuses_a_key_that_it_cannot_honour(assignment, refusal):
    assert f"honour the key '{assignment.partition('=')[0]}'" in refusal(
        "embed", "digits", "f.npz", "--set", assignment
    )
