"""The manual's commands and code run, from a folder of photos to predictions. A small backbone stands in."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

import hcsoinn
from hcsoinn.backbone.names import resolve_checkpoint
from hcsoinn.utils.storage.model_folder import Manifest
from tests.helpers import ROOT, as_options, copy_classes


def text_of(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.fixture
def follow(cli, small, pictures, tmp_path):
    """Lay out the files that the manual speaks of, and run the commands in a text."""
    copy_classes(pictures, tmp_path / "photos", range(4))
    copy_classes(pictures, tmp_path / "more_photos", [4, 5])
    shutil.copytree(pictures / "test", "held_out", ignore=shutil.ignore_patterns("class-00[45]"))
    Path("new").mkdir()
    for label in (1, 2):
        Image.open(pictures / f"test/class-{label:03}/0.png").save(f"new/{label}.jpg", quality=95)

    def run(text):
        commands = re.findall(r"^python main\.py (.*)$", text, re.MULTILINE)
        assert commands
        for words in map(shlex.split, commands):
            makes_model = words[0] == "learn"
            status, _, error = cli(*words, *as_options(small | {"max_epochs": 1} if makes_model else {}))
            assert (status, error) == (0, ""), words

    return run


def test_the_readmes_section(follow):
    follow((ROOT / "README.md").read_text(encoding="utf-8").split("## Your own images")[1].split("\n## ")[0])
    assert json.loads(Path("my_model/model.json").read_text())["task_sizes"] == [4, 2]


def test_the_first_page(follow, small, monkeypatch):
    follow(page := text_of("your-own-images.md"))
    assert "new/2.jpg,1,class-002," in Path("answers.csv").read_text()
    assert Path("confusion.png").exists()
    monkeypatch.setitem(vars(hcsoinn), "create", partial(hcsoinn.create, **small))
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), found := {})
    assert (found["names"], found["probabilities"].shape) == (["class-001", "class-002"], (1, 4))
    assert all(hasattr(found["model"], name) for name in re.findall(r"[ |] `(\w+)\(", page))


def test_corrections(follow, learn):
    for old, new in (("class-000", "apple"), ("class-001", "pear")):
        Path("photos", old).rename(Path("photos", new))
    Path("photos/apple/1.png").rename("photos/apple/1.jpg")
    learn("my_model", "photos")
    keys = hcsoinn.load("my_model").info().keys()
    follow(page := text_of("correcting.md"))
    assert hcsoinn.load("my_model").classes == ["class-002", "class-003"]
    assert all(f"`{key}`" in page for key in keys)


def test_backbones_and_methods(follow):
    follow(page := text_of("backbones.md"))
    assert json.loads(Path("tuned_model/model.json").read_text())["task_sizes"] == [4, 2]
    assert [bool([*Path(name).glob("images*")]) for name in ("tuned_model", "star_model")] == [False, True]
    for name in re.findall(r"(?:backbone_type=|^\| `)(\w+\.\w+)", page, re.MULTILINE):
        assert resolve_checkpoint(name) == name


def test_every_field_of_the_manifest_is_described():
    assert all(f"`{field}`" in text_of("model-format.md") for field in Manifest.model_fields)
