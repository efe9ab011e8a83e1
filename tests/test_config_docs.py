"""The tables of docs/config.md agree with the code, in both directions, and its commands pass a dry run."""

import json
import re
import shlex
from fnmatch import fnmatch
from pathlib import Path

import pytest

from hcsoinn.models.engine.registry import make_settings, method_names
from hcsoinn.models.heads.registry import HEADS
from hcsoinn.utils.config.files import read_overrides
from hcsoinn.utils.data.names import NAMES
from tests.helpers import ROOT, Stream, as_options, page

PAGE, RUNS = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("config.md", "runs.md"))


def code(cell):
    return re.findall(r"`([^`]*)`", cell)


def rows(first_heading):
    """The heading and cells of each row, in the tables whose first heading matches."""
    for table in re.findall(r"(?:^\|.*\n)+", PAGE + RUNS, re.MULTILINE):
        headings, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if re.fullmatch(first_heading, headings[0]):
            yield from ((headings, cells) for cells in body)


def listed(first_heading):
    return {name for _, cells in rows(first_heading) for name in code(cells[0])}


def documented(method):
    """The keys and defaults that a reader of the page would find for a method."""
    changes = []
    for _, (names, *base, differences) in reversed(list(rows("`model_name`"))):
        if method in code(names):
            changes = code(differences) + changes
            method = code(base[0])[0] if base else method
    pairs = []
    for headings, (keys, defaults, third, *_) in rows("Key( of .*)?"):
        takers = code(third if "Methods" in headings else headings[0]) or ["*"]
        excepted = headings[0] == "Key of all but SimpleCIL" and method.startswith("simplecil")
        if any(fnmatch(method, pattern) for pattern in takers) and not excepted:
            pairs += [f"{key}={default}" for key, default in zip(code(keys), code(defaults), strict=True)]
    return read_overrides(pairs + changes)


@pytest.mark.parametrize("method", method_names())
def test_a_method_has_the_keys_and_defaults_of_the_tables(method):
    settings, _ = make_settings({"model_name": method})
    defaults = type(settings).model_construct().model_dump(mode="json")  # as declared: `null` is not yet resolved
    defaults |= {f"kac_config.{key}": value for key, value in defaults.pop("kac_config", {}).items()}
    assert documented(method) == defaults


def test_each_key_stands_once_and_has_a_method():
    keys = [key for _, cells in rows("Key( of .*)?") for key in code(cells[0])]
    assert sorted(keys) == sorted({key for method in method_names() for key in documented(method)})


def test_the_methods_and_data_sets_are_those_of_the_code():
    assert listed("`model_name`") == set(method_names())
    assert listed("`dataset`") == set(NAMES)


def test_the_heads_are_those_that_their_keys_ask_for(tiny, small):
    keys = {key: True for _, cells in rows("Head") for key in code(cells[2])}
    keys |= tiny | small | {"rivals": ["RanPAC", "SLDA", "FeCAM"]}
    kac = Stream(keys, "coda_prompt")
    del keys["use_kac"]
    assert listed("Head") == {*kac.pipeline.heads, *Stream(keys, "foster").pipeline.heads}


def test_the_options_are_those_of_the_heads():
    expected = {(head, *pair) for head, kind in HEADS.items() for pair in kind.options.items()}
    topologies = [head for head in HEADS if head.startswith("HC-SOINN")]
    assert expected == {
        (head, *pair)
        for _, (heads, options, keys) in rows("Heads that take it")
        for head in code(heads) or topologies
        for pair in zip(code(options), code(keys), strict=True)
    }


def test_the_commands_and_fields_of_a_run(cli, tiny, small):
    for words in page("runs.md")[1]:
        assert cli(*words, *(as_options(tiny | small) if "--config" in words else []))[0] == 0, words
    results = json.loads(Path("other_alpha/seed_1/results.json").read_text())
    assert listed("Field of results.json") == set(results)
    assert listed("Field of a head") == set(results["heads"]["HC-SOINN"])


def test_the_commands(cli):
    Path("mine.json").write_text(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    commands = re.findall(r"^python main\.py (.*)$", PAGE, re.MULTILINE)
    assert commands
    for words in map(shlex.split, commands):
        status, _, error = cli(*words, "--dry-run")
        assert (status, error) == (0, ""), words


def test_the_three_kinds_of_other_keys(cli):
    outcomes = (2, "hcsoinn_alpha"), (0, "no effect"), (2, "must be true")
    for (_, cells), (expected, words) in zip(rows("Kind"), outcomes, strict=True):
        status, _, error = cli("--config", "demo", "--set", *code(cells[1]), "--dry-run")
        assert status == expected
        assert words in error
