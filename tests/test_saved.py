"""Saved models: they come back whole, after a kill, a full disk or a rival too, and a run goes on from them."""

import json
import os
import pickle
import shutil
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from hcsoinn import load
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.registry import method_names
from hcsoinn.models.saved import learning
from hcsoinn.models.saved.model import Model
from hcsoinn.utils.storage import model_folder
from tests import processes
from tests.helpers import ROOT, as_options, contents, copy_classes, needs_cuda, write_config
from tests.processes import start, status_of

BASELINES = [name for name in method_names() if not name.endswith("_hcsoinn")]
ALL_HEADS = {"use_hc_soinn": True, "use_feature_alignment": True, "use_hc_soinn_fc_fusion": True}
ON_SIX_BLOCKS = {
    "sema": {"adapt_start_layer": 4, "adapt_end_layer": 5, "exp_threshold": 0},  # grows in every task
    "cllora": {"general_pos": [0, 1, 2], "specific_pos": [3, 4, 5]},
}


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
            if len(self.learner.tasks) == 2:
                raise KeyboardInterrupt
            original(self, *args)

        original = Pipeline.learn
        with monkeypatch.context() as patch:
            patch.setattr(Pipeline, "learn", learn)
            assert cli(*argv)[0] == 130

    return run


@pytest.fixture
def model(learn, pictures, tmp_path):
    """A model of two classes, with stored images."""
    learn(tmp_path / "m", copy_classes(pictures, tmp_path / "two", [0, 1]), "--set=use_feature_alignment=true")
    return tmp_path / "m"


def outcome(folder):
    results = json.loads(Path(folder, "seed_1/results.json").read_text())
    return {key: value for key, value in results.items() if key != "seconds"}


def is_tidy(folder):
    return contents(folder).keys() == {"model.json", *json.loads((folder / "model.json").read_text())["parts"].values()}


def edit_manifest(folder, change):
    manifest = json.loads((folder / "model.json").read_text())
    change(manifest)
    (folder / "model.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", BASELINES)
def test_every_learner_is_saved_whole(name, config, cli, stopped, learn, pictures, queries, tmp_path, monkeypatch):
    """It scores alike in another process and folder, a run resumes from it, and `learn` adds to it."""
    living, save = [], Model.save
    monkeypatch.setattr(Model, "save", lambda self, *args: (living.append(self), save(self, *args)))
    command = ("--config", config(name))
    assert cli(*command, "--output=whole")[0] == 0
    unbroken = living[-1]

    moved = shutil.move("whole/seed_1/model", tmp_path / "moved")
    assert status_of(start(processes.scored, moved, queries, tmp_path / "whole/scores.npz")) == 0

    stopped(*command, "--output=broken")
    status, output, _ = cli(*command, "--output=broken", "--resume")
    assert (status, output.count("Learning on")) == (0, 1)
    assert outcome("broken") == outcome("whole")
    torch.testing.assert_close(
        living[-1].pipeline.state()["learner"], unbroken.pipeline.state()["learner"], atol=0, rtol=0
    )
    for head in unbroken.pipeline.heads:
        unbroken.head = living[-1].head = head
        scores = unbroken.scores(queries)
        assert_allclose(np.load("whole/scores.npz")[head], scores, atol=1e-5)
        assert_allclose(living[-1].scores(queries), scores, atol=1e-4)

    for label, target in ((0, "class-000"), (3, "class-003"), (4, "x"), (5, "y")):
        shutil.copytree(pictures / f"test/class-{label:03}", tmp_path / "more" / target)
    assert "Classes: 8 (2 new). Images: 48 (12 new)" in learn(moved, "more")
    assert load(moved).predict(queries[:12]) == [path.parent.name for path in queries[:12]]


@pytest.mark.parametrize("name", ["default", "coda"])
def test_a_model_of_format_1_still_opens_and_learns(name, learn, small, pictures, tmp_path):
    kept = ROOT / "tests/format-1"
    changes, images = {"backbone_weights": small["backbone_weights"]}, sorted(kept.glob("*.png"))
    expected = json.loads((kept / f"{name}-scores.json").read_text())
    assert expected.keys() == load(kept / name, changes=changes).pipeline.heads.keys()
    for head, scores in expected.items():
        assert_allclose(load(kept / name, head, "cpu", changes).scores(images), scores, atol=1e-3)
    learn(shutil.copytree(kept / name, tmp_path / "m"), copy_classes(pictures, tmp_path / "p", [4, 5]))
    assert load("m").classes == [f"class-{label:03}" for label in range(6)]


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
    assert status_of(start(processes.killed, command, tmp_path / "m", 1, "rename .model.json")) == -signal.SIGKILL
    assert "not a saved model" in refusal("predict", "m", pictures)
    learn("m", copy_classes(pictures, tmp_path / "two", [0, 1]))
    assert is_tidy(tmp_path / "m")


@pytest.mark.parametrize(("moment", "words"), [(1, "rename .heads"), (2, "rename .model"), (1, "rename .results")])
def test_a_killed_run_resumes_to_the_same_result(moment, words, config, cli, tmp_path):
    command = ("--config", config("coda_prompt"), "--output", tmp_path / "killed")
    assert status_of(start(processes.killed, command, tmp_path / "killed", moment, words)) == -signal.SIGKILL
    assert cli(*command, "--resume")[0] == cli(*command[:2], "--output=whole")[0] == 0
    assert outcome("killed") == outcome("whole")
    assert is_tidy(tmp_path / "killed/seed_1/model")


def starve(argv, max_bytes):
    """The one line of a command that must fail."""
    reader, writer = processes.context.Pipe(duplex=False)
    assert status_of(start(processes.starved, argv, max_bytes, writer)) == 2
    (line,) = os.read(reader.fileno(), 1 << 16).decode().splitlines()
    return line


@pytest.mark.parametrize("max_bytes", [100, 20_000])
def test_a_full_disk_leaves_the_old_model(max_bytes, model, pictures):
    before = contents(model)
    assert f"File too large: '{model}" in starve(("learn", model, pictures), max_bytes)
    assert contents(model) == before


@pytest.mark.parametrize("max_bytes", [100, 20_000])
def test_a_run_survives_a_full_disk(max_bytes, config, stopped, cli, tmp_path):
    command = ("--config", config("simplecil"), "--output", tmp_path / "out", "--resume")
    stopped(*command)
    before = contents(tmp_path / "out/seed_1/model")
    assert "File too large" in starve(command, max_bytes)
    assert contents(tmp_path / "out/seed_1/model") == before
    assert cli(*command)[0] == 0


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
        monkeypatch.setattr(model_folder, "_read_part", read_part)
        learn(model, pictures)
        return read_part(path)

    read_part = model_folder._read_part
    monkeypatch.setattr(model_folder, "_read_part", overtake)
    assert len(load(model).classes) == 6


def test_a_save_rewrites_only_what_changed(model, learn, pictures):
    (album,) = model.glob("images0-*")
    written = album.stat().st_mtime_ns
    learn(model, pictures)
    assert album.stat().st_mtime_ns == written


def test_resuming_another_experiment_is_refused(config, stopped, cli, refusal, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    command = ("--config", config("simplecil", dataset=str(data)))
    stopped(*command)
    (model,) = tmp_path.glob("logs/**/model")
    before = contents(tmp_path / "logs")
    assert "add --resume" in refusal(*command)
    assert "unfinished run" in refusal("learn", model, pictures / "test")
    for where in ((), ("--output", model.parents[1])):
        assert "differs in increment" in refusal(*command, *where, "--resume", "--set=increment=1")
    image = data / "train/class-005/0.png"
    original = image.read_bytes()
    image.write_bytes(original[:-1] + b"\0")  # the same name and size
    assert "differs in the content of dataset" in refusal(*command, "--resume")
    assert contents(tmp_path / "logs") == before
    image.write_bytes(original)
    assert "Resuming after task 2 of 3" in cli(*command, "--resume")[1]


def test_a_run_on_features_resumes_but_reads_no_image(config, stopped, cli, refusal, pictures):
    rng, labels = np.random.default_rng(0), np.arange(60) % 6
    arrays = {f"{split}_features": rng.normal(size=(60, 8)) + np.eye(8)[labels] for split in ("train", "test")}
    np.savez("f.npz", **arrays, train_labels=labels, test_labels=labels)
    command = ("--config", config("simplecil", dataset="f.npz"))
    stopped(*command, "--output=broken")
    assert cli(*command, "--output=broken", "--resume")[0] == cli(*command, "--output=whole")[0] == 0
    assert outcome("broken") == outcome("whole")
    assert "feature file" in refusal("predict", "whole/seed_1/model", pictures)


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
        (lambda manifest: manifest.update(format=2), "format 2 by a newer hcsoinn"),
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


def test_a_class_is_renamed_in_the_manifest(model, queries):
    edit_manifest(model, lambda manifest: manifest.update(classes=["pear", "plum"]))
    assert_array_equal(load(model).predict(queries[2:4]), ["pear", "plum"])


def test_weights_that_a_model_names_run_no_code(model, refusal, pictures, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (model / "weights.pth").write_bytes(pickle.dumps(MakesFolder(), protocol=2))
    edit_manifest(model, lambda manifest: manifest["config"].update(backbone_weights=str(model / "weights.pth")))
    assert "weights.pth does not load" in refusal("predict", model, pictures)
    assert not (tmp_path / "ran").exists()


@needs_cuda
@pytest.mark.parametrize("name", BASELINES)
def test_a_run_resumes_on_a_gpu(name, config, stopped, cli, queries):
    command = ("--config", config(name, device="cuda"), "--output=out", "--resume")
    stopped(*command)
    assert cli(*command)[0] == 0
    on_gpu, on_cpu = (load("out/seed_1/model", device=device).scores(queries) for device in ("cuda", "cpu"))
    assert_allclose(on_gpu, on_cpu, atol=0.05)
