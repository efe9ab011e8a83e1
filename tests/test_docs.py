"""What holds for every page: its runs pass a dry run, and its links and scripts exist. Pages have further tests."""

import re
import shlex

import pytest

from hcsoinn.models.engine import feature_file
from scripts.paper.command import main as reproduce
from tests.helpers import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
NEED_FILES = (
    "adding-a-head.md",
    "adding-a-method.md",
    "config.md",
    "your-own-images.md",
)  # their own tests make those, and run them


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def test_every_run_passes_a_dry_run(cli):
    pages = "\n".join(text_of(name) for name in PAGES if name not in NEED_FILES)
    commands = re.findall(r"^(?:python|torchrun .*?) main\.py (--config .*)$", pages, re.MULTILINE)
    assert commands
    for command in commands:
        status, _, error = cli(*shlex.split(command, comments=True), "--dry-run")
        assert (status, error) == (0, ""), command


def test_the_readmes_figure_passes_a_dry_run():
    ((study, options),) = re.findall(r"scripts/(figure\d)\.sh (.*)", text_of("README.md").replace("\\\n", ""))
    assert reproduce([study, *shlex.split(options), "--dry-run"]) == 0


def test_every_export_is_taken(cli, monkeypatch):
    exports = []
    monkeypatch.setattr(feature_file, "export_features", lambda *arguments: exports.append(arguments))
    commands = re.findall(
        r"^(?:python|torchrun .*?) main\.py (embed .*)$", "\n".join(map(text_of, PAGES)), re.MULTILINE
    )
    assert all(cli(*shlex.split(command))[0] == 0 for command in commands)
    assert len(exports) == len(commands) > 0


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(name)):
        target = PAGES[name].parent / (file or name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"\b(?:scripts|exps|tests)/[\w/.]+\.(?:py|sh|json)\b", text_of(name)):
        assert (ROOT / path).exists()


def test_the_readmes_code():
    exec("\n".join(re.findall(r"```python\n(.*?)```", text_of("README.md"), re.DOTALL)), found := {})
    assert found["labels"].tolist() == [0, 1, 2]
