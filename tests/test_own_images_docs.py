"""The manual's commands and code run, from a folder of photos to predictions. A small backbone stands in."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from hcsoinn.backbone.names import resolve_checkpoint
from hcsoinn.utils.storage.model_folder import Manifest
from tests.helpers import ROOT, as_options, copy_classes

PAGE = ROOT / "docs/your-own-images.md"


@pytest.fixture
def follow(cli, small, pictures, tmp_path):
    """Lay out the files that the manual speaks of, and run the commands in a text."""
    copy_classes(pictures, tmp_path / "photos", range(4))
    copy_classes(pictures, tmp_path / "more_photos", [4, 5])
    shutil.copytree(pictures / "test", "held_out", ignore=shutil.ignore_patterns("class-00[45]"))
    Path("new").mkdir()
    for label in (1, 2):
        Image.open(pictures / f"test/class-{label:03}/0.png").save(f"new/{label}.jpg", quality=95)
    Path("labels.csv").write_text("path,label\nnew/1.jpg,apple\nnew/2.jpg,pear\n")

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


def test_the_manual(follow):
    page = PAGE.read_text(encoding="utf-8")
    follow(page)
    assert "new/2.jpg,1,class-002," in Path("answers.csv").read_text()
    assert Path("confusion.png").exists()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), found := {})
    assert (found["names"], found["scores"].shape) == (["class-001", "class-002"], (1, 6))
    assert json.loads(Path("tuned_model/model.json").read_text())["task_sizes"] == [4, 2]
    for name in re.findall(r"backbone_type=(\S+)", page):
        assert resolve_checkpoint(name) == name
    assert all(f"`{field}`" in page for field in Manifest.model_fields)
