"""Saved models: they come back whole, after a kill, a full disk or a rival too, and a run goes on from them."""

import json
import os
import pickle
import shutil
import signal
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from hcsoinn import UserError, create, load
from hcsoinn.models.engine.registry import method_names
from hcsoinn.models.saved import learning
from hcsoinn.models.saved.keys import Request
from hcsoinn.models.saved.model import Model
from hcsoinn.models.saved.state import ModelState
from hcsoinn.utils.storage import model_folder
from tests import processes
from tests.helpers import ROOT, as_options, contents, copy_classes, is_tidy, needs_cuda, outcome
from tests.processes import start, starve, status_of

BASELINES = [name for name in method_names() if not name.endswith("_hcsoinn")]


@pytest.fixture
def model(learn, pictures, tmp_path):
    """A model of two classes, with stored images."""
    two = copy_classes(pictures, tmp_path / "two", [0, 1])
    learn(tmp_path / "m", two, "--set=use_feature_alignment=true", "--keep-images")
    return tmp_path / "m"


def edit_manifest(folder, change):
    manifest = json.loads((folder / "model.json").read_text())
    change(manifest)
    (folder / "model.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", BASELINES)
def test_every_learner_is_saved_whole(name, config, cli, stopped, learn, pictures, queries, tmp_path, monkeypatch):
    """It scores alike in another process and folder, a run resumes from it, and `learn` adds to it."""
    living, save = [], ModelState.save
    monkeypatch.setattr(ModelState, "save", lambda self, *args: (living.append(self), save(self, *args)))
    command = ("--config", config(name))
    assert cli(*command, "--output=whole")[0] == 0
    unbroken = living[-1]

    moved = shutil.move("whole/seed_1/model", tmp_path / "moved")
    assert status_of(start(processes.scored, moved, queries, tmp_path / "whole/scores.npz")) == 0

    stopped(*command, "--output=broken")
    status, output, _ = cli(*command, "--output=broken", "--resume")
    assert (status, output.count("Learning on")) == (0, 1)
    assert outcome("broken") == outcome("whole")
    torch.testing.assert_close(living[-1].pipeline.source.state(), unbroken.pipeline.source.state(), atol=0, rtol=0)
    unbroken, resumed = (Model(state, Request({}, {})) for state in (unbroken, living[-1]))
    for head in unbroken.heads:
        unbroken.head = resumed.head = head
        scores = unbroken.scores(queries)
        assert_allclose(np.load("whole/scores.npz")[head], scores, atol=1e-5)
        assert_allclose(resumed.scores(queries), scores, atol=1e-4)

    for label, target in ((0, "class-000"), (3, "class-003"), (4, "x"), (5, "y")):
        shutil.copytree(pictures / f"test/class-{label:03}", tmp_path / "more" / target)
    assert "Classes: 8 (2 new). Images: 48 (12 new)" in learn(moved, "more")
    assert load(moved).predict(queries[:12]) == [path.parent.name for path in queries[:12]]


@pytest.mark.parametrize("name", ["default", "coda"])
def test_a_model_of_format_1_still_opens_and_learns(name, learn, small, pictures, tmp_path):
    kept = ROOT / "tests/format-1"
    changes, images = {"backbone_weights": small["backbone_weights"]}, sorted(kept.glob("*.png"))
    expected = json.loads((kept / f"{name}-scores.json").read_text())
    assert list(expected) == load(kept / name, changes=changes).heads
    for head, scores in expected.items():
        found = load(kept / name, head, "cpu", changes).scores(images)
        if head.startswith("HC-SOINN-W"):  # its score has improved since
            assert_array_equal(found.argmax(axis=1), np.argmax(scores, axis=1))
        else:
            assert_allclose(found, scores, atol=1e-3)
    learn(shutil.copytree(kept / name, tmp_path / "m"), copy_classes(pictures, tmp_path / "p", [4, 5]))
    assert load("m").classes == [f"class-{label:03}" for label in range(6)]


def test_a_model_of_format_2_still_opens_and_is_edited(small, tmp_path):
    """It learned the eight images beside it as a, b, c and d, and then forgot b."""
    kept, changes = ROOT / "tests/format-2", {"backbone_weights": small["backbone_weights"]}
    images, expected = sorted(kept.glob("*.png")), json.loads((kept / "expected.json").read_text())
    model = load(shutil.copytree(kept / "model", tmp_path / "m"), device="cpu", changes=changes)
    assert_allclose(model.scores(images), expected["scores"], atol=1e-3)
    assert_allclose(model.predict_proba(images), expected["probabilities"], atol=1e-2)
    assert model.explain(images[-1])[0][0][:2] == ("/photos/7.png", "d")
    model.forget("a", images=["/photos/7.png"])
    clean = create(tmp_path / "clean", **small).learn(images[4:7], ["c", "c", "d"])
    assert_allclose(model.scores(images), clean.scores(images), atol=1e-3)


def test_a_model_loads_and_scores_in_inference_mode(model, queries):
    with torch.inference_mode():
        scores = load(model, changes={"precision": "auto"}).scores(queries)
    assert_allclose(scores, load(model, changes={"precision": "auto"}).scores(queries), atol=1e-5)


def test_a_killed_learn_leaves_the_old_model_or_the_new(model, learn, pictures, queries, tmp_path):
    lesson = copy_classes(pictures, tmp_path / "three", range(3))
    learn(shutil.copytree(model, tmp_path / "new"), lesson)
    whole, met = {2: load(model).scores(queries), 3: load("new").scores(queries)}, set()
    for moment in count(1):
        folder = shutil.copytree(model, tmp_path / f"killed-{moment}")
        status = status_of(start(processes.killed, ("learn", folder, lesson, "--device=cpu"), folder, moment))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        scores = load(folder).scores(queries)
        assert_allclose(scores, whole[scores.shape[1]], atol=1e-4)
        met.add(scores.shape[1])
        learn(folder, pictures)
        assert is_tidy(folder)
    assert met == {2, 3}


def test_a_killed_first_learn_can_be_run_again(learn, small, refusal, pictures, tmp_path):
    command = ("learn", tmp_path / "m", pictures, *as_options(small))
    assert status_of(start(processes.killed, command, tmp_path / "m", 1, "rename .unfinished")) == -signal.SIGKILL
    assert "not a saved model" in refusal("predict", "m", pictures)
    learn("m", copy_classes(pictures, tmp_path / "two", [0, 1]))
    assert is_tidy(tmp_path / "m")


def test_a_model_that_has_lost_its_manifest_keeps_its_parts(model, small, refusal, pictures):
    (model / "model.json").unlink()
    before = contents(model)
    assert "parts but not its model.json" in refusal("learn", model, pictures, *as_options(small))
    assert contents(model) == before


def test_save_writes_a_backup_and_never_the_live_folder(model, learn, pictures, tmp_path):
    loaded, before = load(model), contents(model)
    loaded.save("backup")
    assert contents(tmp_path / "backup") == contents(model) == before
    with pytest.raises(UserError, match="holds a model already"):
        loaded.save("backup")
    learn(model, pictures)
    newer = contents(model)
    for target in ("stale", model):
        with pytest.raises(UserError, match="another process"):
            loaded.save(target)
    assert contents(model) == newer and not (tmp_path / "stale").exists()


@pytest.mark.parametrize("max_bytes", [100, 20_000])
def test_a_full_disk_leaves_the_old_model(max_bytes, model, pictures):
    before = contents(model)
    assert f"File too large: '{model}" in starve(("learn", model, pictures), max_bytes)
    assert contents(model) == before


def test_during_a_learn_another_is_refused_and_predict_works(model, refusal, pictures, queries):
    arrived, released = processes.context.Event(), processes.context.Event()
    first = start(processes.held, ("learn", model, pictures), model, "rename .model.json", arrived, released)
    assert arrived.wait(300)
    assert "another process" in refusal("learn", model, pictures / "test")
    assert load(model).scores(queries).shape == (18, 2)
    released.set()
    assert status_of(first) == 0
    assert load(model).scores(queries).shape == (18, 6)


def test_a_learn_that_was_overtaken_overwrites_nothing(model, learn, refusal, pictures, tmp_path, monkeypatch):
    def overtake(paths):
        monkeypatch.setattr(learning, "check_images", list)
        learn(model, copy_classes(pictures, tmp_path / "rival", [5]))

    monkeypatch.setattr(learning, "check_images", overtake)
    assert "just changed the model" in refusal("learn", model, copy_classes(pictures, tmp_path / "p", [2]))
    assert load(model).classes[2:] == ["class-005"]


def test_a_reader_that_was_overtaken_gets_the_new_model(model, learn, pictures, monkeypatch):
    def overtake(path):
        monkeypatch.setattr(model_folder, "read_part", read_part)
        learn(model, pictures)
        return read_part(path)

    read_part = model_folder.read_part
    monkeypatch.setattr(model_folder, "read_part", overtake)
    assert len(load(model).classes) == 6


def test_a_save_rewrites_only_what_changed(model, learn, pictures):
    (shard,) = model.glob("images0-*")
    written = shard.stat().st_mtime_ns
    learn(model, pictures)
    assert shard.stat().st_mtime_ns == written


def test_a_damaged_or_missing_file_is_refused_by_name(model, refusal, pictures):
    for name, whole in contents(model).items():
        middle = len(whole) // 2
        for content in (b"", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 0x80]) + whole[middle + 1 :]):
            (model / name).write_bytes(content)
            assert name in refusal("predict", model, pictures)
            assert name in refusal("learn", model, pictures)
        (model / name).unlink()
        assert name in refusal("predict", model, pictures)
        (model / name).write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest.update(format=3), "format 3 by a newer hcsoinn"),
        (lambda manifest: manifest["classes"].pop(), "expected 2 different classes"),
        (lambda manifest: manifest["parts"].pop("heads"), "do not fit"),
        (lambda manifest: manifest["parts"].pop("images0"), "do not fit"),
        (lambda manifest: manifest["parts"].update(heads="../heads-00000000.safetensors"), "parts: String should"),
        (lambda manifest: manifest["config"].update(model_name="os"), "no method is called 'os'"),
        (lambda manifest: manifest["config"].update(use_ncm=True), "do not fit"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(change, words, model, refusal, pictures):
    edit_manifest(model, change)
    line = refusal("predict", model, pictures)
    assert "model.json" in line
    assert words in line


def test_a_calibration_that_cannot_be_used_is_refused(model, refusal, pictures):
    edit_manifest(model, lambda manifest: manifest["calibration"]["HC-SOINN-W+STAR"].update(temperature=0))
    assert "damaged (calibration" in refusal("predict", model, pictures)


def test_a_class_is_renamed_in_the_manifest(model, queries):
    edit_manifest(model, lambda manifest: manifest.update(classes=["pear", "plum"]))
    assert_array_equal(load(model).predict(queries[2:4]), ["pear", "plum"])


def test_weights_that_a_model_names_run_no_code(model, refusal, pictures, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (model / "weights.pth").write_bytes(pickle.dumps(MakesFolder(), protocol=2))
    edit_manifest(model, lambda manifest: manifest["config"].update(backbone_weights=str(model / "weights.pth")))
    with patch("torch.load", side_effect=AssertionError) as opened:
        for command in ("predict", "evaluate", "learn"):
            assert "name it yourself, with --set backbone_weights=FILE" in refusal(command, model, pictures)
    opened.assert_not_called()
    assert "does not load" in refusal("predict", model, pictures, f"--set=backbone_weights={model}/weights.pth")
    assert not (tmp_path / "ran").exists()


@needs_cuda
@pytest.mark.parametrize("name", BASELINES)
def test_a_run_resumes_on_a_gpu(name, config, stopped, cli, queries):
    command = ("--config", config(name, device="cuda"), "--output=out", "--resume")
    stopped(*command)
    assert cli(*command)[0] == 0
    on_gpu, on_cpu = (load("out/seed_1/model", device=device).scores(queries) for device in ("cuda", "cpu"))
    assert_allclose(on_gpu, on_cpu, atol=0.05)
