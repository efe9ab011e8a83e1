"""Input past a limit is refused before any work, and an error is one short line whatever it quotes."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

from hcsoinn.utils.data.features import read_features
from hcsoinn.utils.errors import MAX_LINE, UserError, first_few
from hcsoinn.utils.report.log import log


def test_an_error_is_one_short_line_that_keeps_both_ends():
    error = UserError("name: " + "a\n\x1b[2J\udcff\u2028" * 50_000 + " is the cause")
    assert len(text := str(error)) <= MAX_LINE
    assert text.isprintable()
    assert text.startswith("name: a\\n\\x1b[2J\\udcff\\u2028")
    assert text.endswith(" is the cause")
    assert str(pickle.loads(pickle.dumps(error))) == text
    assert str(UserError("crème, りんご")) == "crème, りんご"


def test_a_list_gives_its_first_few_and_its_count():
    assert first_few("abc") == "a, b, c"
    assert first_few(range(2000)) == "0, 1, 2 and 1,997 more"
    assert len(first_few(["x" * 10_000] * 9)) < MAX_LINE


def test_a_name_in_the_log_cannot_command_the_terminal(capsys):
    log.info("a table\nof \x1b[2J")
    assert capsys.readouterr().out == "a table\nof \\x1b[2J\n"


def test_a_mistyped_name_of_a_data_set_is_not_taken_for_a_path(cli, refusal):
    assert "did you mean 'digits'" in refusal("--config=demo", "--dry-run", "--set=dataset=digits.")
    assert '"dataset": "digits"' in cli("--config=demo", "--dry-run", "--set=dataset= Digits ")[1]


@pytest.mark.parametrize("depth", [17, 900, 200_000])
def test_a_deeply_nested_value_is_refused(depth, refusal, tmp_path):
    value = "[" * depth + "]" * depth
    assert "--set seed: nested more than 16 deep" in refusal("--config=demo", "--dry-run", f"--set=seed={value}")
    (tmp_path / "c.json").write_text(f'{{"seed": {value}}}')
    assert "nested more than 16 deep" in refusal("--config=c.json", "--dry-run")


def test_huge_and_binary_settings_are_not_echoed(refusal, tmp_path):
    Image.effect_noise((64, 64), 50).save("photo.jpg")
    assert "photo.jpg: not UTF-8 text" in refusal("--config=photo.jpg")
    long = "x" * 100_000
    for setting in (long, f"{long}=1", f"seed={long}", f"model_name={long}", f"backbone_type={long}"):
        assert len(refusal("--config=demo", "--dry-run", f"--set={setting}")) < MAX_LINE + 10
    for number in range(30):
        (tmp_path / f"{number}.json").write_text(f'{{"extends": "{number + 1}.json"}}')
    assert "0.json: extends a chain of more than 16 files" in refusal("--config=0.json")


@pytest.mark.parametrize(
    ("key", "shape", "kind", "words"),
    [
        ("train_features", (2, 70_000), "<f4", "70,000 wide, and the limit is 65,536"),
        ("train_features", (10**9, 768), "<f4", "the limit for it is 256 MiB"),
        ("test_labels", (2,), "<U100000000", "the limit for it is"),
        ("train_labels", (10**12,), "<U0", "the limit for it is"),
        ("train_labels", (2,), "|V8", "neither numbers nor text"),
        ("train_features", (9, 9), "<f4", "not a readable .npz"),
    ],
)
def test_a_feature_file_is_refused_by_its_headers(key, shape, kind, words, tmp_path):
    arrays = {"train_features": np.eye(2), "train_labels": [0, 1], "test_features": np.eye(2), "test_labels": [0, 1]}
    np.savez(tmp_path / "f.npz", **{name: array for name, array in arrays.items() if name != key})
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": kind, "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "f.npz", "a") as archive:
        archive.writestr(f"{key}.npy", header.getvalue())
    with pytest.raises(UserError, match=words):
        read_features(tmp_path / "f.npz")
