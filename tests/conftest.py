"""Small stand-ins that need no network: coloured pictures, and a ViT-Tiny of random weights at 32 pixels."""

import os
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from hcsoinn.backbone.names import TINY
from hcsoinn.main import main
from hcsoinn.models.engine.pipeline import Pipeline
from tests.helpers import ALL_HEADS, ON_SIX_BLOCKS, SMALL, as_options, write_config, write_pictures, write_small_weights

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report to its maker


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model(TINY).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Six classes, with six training and three test images each."""
    return write_pictures(tmp_path_factory.mktemp("pictures"), classes=6)


@pytest.fixture(scope="session")
def tiny(weights, pictures):
    """The keys that make any method run in seconds: tasks of 3, 2 and 1 classes."""
    return {
        "dataset": str(pictures),
        "backbone_type": TINY,
        "backbone_weights": str(weights),
        "image_size": 32,
        "init_cls": 3,
        "increment": 2,
        "max_epochs": 2,
        "seed": [1],
        "device": "cpu",
        "precision": "float32",
    }


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The keys of a backbone that loads in an instant."""
    weights = write_small_weights(tmp_path_factory.mktemp("weights") / "small.safetensors")
    keys = {"backbone_type": SMALL, "backbone_weights": str(weights), "image_size": 32}
    return keys | {"device": "cpu", "precision": "float32"}


@pytest.fixture
def learn(cli, small):
    """Run a `learn` that must succeed, on the small backbone, and give its output."""

    def run(model, images, *options):
        status, output, error = cli("learn", model, images, *as_options(small), *options)
        assert (status, error) == (0, "")
        return output

    return run


@pytest.fixture(scope="session")
def queries(pictures):
    return sorted(pictures.glob("test/*/*.png"))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in an empty folder, and give its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        status = main([str(word) for word in argv])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refusal(cli):
    """Run a command that must be refused, and give its one line."""

    def run(*argv):
        status, _, error = cli(*argv)
        assert status == 2
        assert len(error.splitlines()) == 1
        return error

    return run


@pytest.fixture(scope="session")
def photographs():
    """Twenty classes of the Grocery Store Dataset (Klasson, Zhang and Kjellström, 2019)."""
    if "HCSOINN_TEST_DATA" not in os.environ:
        pytest.skip("HCSOINN_TEST_DATA names no folder of real photographs")
    return Path(os.environ["HCSOINN_TEST_DATA"], "grocery-20")


@pytest.fixture
def config(small, pictures, tmp_path):
    """A run of three tasks, with every head."""

    def write(name, **changes):
        keys = {"model_name": name, "dataset": str(pictures), "init_cls": 2, "increment": 2, "max_epochs": 1, "seed": 1}
        return write_config(tmp_path / "c.json", small | keys | ALL_HEADS | ON_SIX_BLOCKS.get(name, {}) | changes)

    return write


@pytest.fixture
def stopped(cli, monkeypatch):
    """Run a command, and press Ctrl-C as its third task begins."""

    def run(*argv):
        def learn(self, *args):
            if len(self.source.tasks) == 2:
                raise KeyboardInterrupt
            original(self, *args)

        original = Pipeline.learn
        with monkeypatch.context() as patch:
            patch.setattr(Pipeline, "learn", learn)
            assert cli(*argv)[0] == 130

    return run
