"""The shell scripts reach their studies, and the manual's commands are ones that they take."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from scripts.paper.command import STUDIES, main
from tests.helpers import ROOT
from tests.studies import reproduce

PAGE = (ROOT / "docs" / "reproducing.md").read_text(encoding="utf-8")


def test_each_script_passes_its_arguments_to_its_study(tmp_path):
    """In a copy whose environment is a `python` that prints its arguments."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "scripts/environment.sh").write_text("root=.\nuse_environment() { :; }\n")
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    for name in STUDIES:
        printed = subprocess.check_output([f"scripts/{name}.sh", "--output", "a b"], cwd=tmp_path, env=environment)
        assert printed.decode().splitlines() == ["./scripts/reproduce.py", name, "--output", "a b"]


def test_the_manual_has_every_study_and_its_commands_are_taken():
    commands = re.findall(r"scripts/(\w+)\.sh([^`\n]*)", PAGE)
    assert {name for name, _ in commands} == STUDIES.keys()
    for name, options in commands:
        assert main([name, *shlex.split(options, comments=True), "--dry-run"]) == 0
    for options in re.findall(r"`(--set \w+=[^`]+)`", PAGE):
        assert main(["table8", *shlex.split(options), "--dry-run"]) == 0


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_with_no_data_gives_empty_cells_and_no_picture(name, tmp_path):
    status, rows = reproduce(name, tmp_path, "--dataset", "inr", "--data-root", tmp_path, "--quick")
    assert status == 1 and "Did not finish" in rows[0]["Notes"]
    assert not any(re.fullmatch(r"[\d.]+", text) for row in rows for text in row.values())
    assert not list(tmp_path.rglob("*.png"))
