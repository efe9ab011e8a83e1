"""The examples in the manual and the docstrings run, and print what they say."""

import doctest
import re
from pathlib import Path

import pytest

from hcsoinn.utils import hcsoinn, star


@pytest.mark.parametrize("module", [hcsoinn, star])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_the_manual(capsys):
    page = (Path(__file__).parents[1] / "docs" / "python-api.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised and capsys.readouterr().out.splitlines() == promised
