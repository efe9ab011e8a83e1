"""A stopped run goes on to the result of an unbroken one."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch

from hcsoinn.models.engine.checkpoints import Phase
from hcsoinn.utils.storage import model_folder
from tests import processes
from tests.helpers import contents, is_tidy, outcome
from tests.processes import start, starve, status_of


@pytest.mark.parametrize(("moment", "words"), [(1, "rename .heads"), (2, "rename .model"), (1, "rename .results")])
def test_a_killed_run_resumes_to_the_same_result(moment, words, config, cli, tmp_path):
    command = ("--config", config("coda_prompt"), "--output", tmp_path / "killed")
    assert status_of(start(processes.killed, command, tmp_path / "killed", moment, words)) == -signal.SIGKILL
    assert cli(*command, "--resume")[0] == cli(*command[:2], "--output=whole")[0] == 0
    assert outcome("killed") == outcome("whole")
    assert is_tidy(tmp_path / "killed/seed_1/model")


@pytest.mark.parametrize("max_bytes", [100, 20_000])
def test_a_run_survives_a_full_disk(max_bytes, config, stopped, cli, tmp_path):
    command = ("--config", config("simplecil"), "--output", tmp_path / "out", "--resume")
    stopped(*command)
    before = contents(tmp_path / "out/seed_1/model")
    assert "File too large" in starve(command, max_bytes)
    assert contents(tmp_path / "out/seed_1/model") == before
    assert cli(*command)[0] == 0


def test_resuming_another_experiment_is_refused(config, stopped, cli, refusal, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    command = ("--config", config("simplecil", dataset=str(data)))
    stopped(*command)
    (model,) = tmp_path.glob("logs/**/model")
    before = contents(tmp_path / "logs")
    assert "add --resume" in refusal(*command)
    assert "unfinished run" in refusal("learn", model, pictures / "test")
    assert "differs in increment" in refusal(*command, "--output", model.parents[1], "--resume", "--set=increment=1")
    image = data / "train/class-005/0.png"
    original = image.read_bytes()
    image.write_bytes(original[:-1] + b"\0")  # the same name and size
    assert "differs in the content of dataset" in refusal(*command, "--output", model.parents[1], "--resume")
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


def test_an_unrelated_stopped_run_does_not_keep_another_from_starting(config, stopped, cli):
    command = ("--config", config("simplecil"))
    stopped(*command)
    status, output, _ = cli(*command, "--resume", "--set=increment=4")
    assert status == 0
    assert "differs in increment, so this one starts anew" in output
    assert "Resuming after task 2 of 3" in cli(*command, "--resume")[1]


@pytest.mark.parametrize(
    ("name", "epochs_saved"), [("aper_adapter", 1), ("ease", 3), ("cllora", 5), ("coda_prompt", 8)]
)
def test_a_run_goes_on_after_its_last_finished_epoch(name, epochs_saved, config, cli, refusal, tmp_path, monkeypatch):
    """In the first task, as its training ends, and in the middle of later ones, where the features have drifted."""
    command, saves, save = ("--config", config(name, max_epochs=3, batch_size=5)), [], Phase.save

    def stopping(self, *arguments, **keys):
        save(self, *arguments, **keys)
        saves.append(1)
        if len(saves) == epochs_saved:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Phase, "save", stopping)
        assert cli(*command, "--output=broken")[0] == 130
    assert "add --resume" in refusal(*command, "--output=broken")
    assert "differs in init_lr" in refusal(*command, "--output=broken", "--resume", "--set=init_lr=1")
    status, output, _ = cli(*command, "--output=broken", "--resume")
    assert (status, output.count("=> Loss")) == (0, (3 if name == "aper_adapter" else 9) - epochs_saved)
    assert cli(*command, "--output=whole")[0] == cli("rescore", "broken", "--output=again")[0] == 0
    assert outcome("broken") == outcome("whole")
    assert outcome("again")["heads"] == outcome("whole")["heads"]
    records = [json.loads((tmp_path / run / "seed_1/record/record.json").read_text()) for run in ("broken", "whole")]
    assert [task["versions"] for task in records[0]["tasks"]] == [task["versions"] for task in records[1]["tasks"]]
    states = (model_folder.read(tmp_path / run / "seed_1/model").parts["learner"] for run in ("broken", "whole"))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert not (tmp_path / "broken/seed_1/checkpoints").exists()


def test_a_run_that_diverged_leaves_its_folder_free(config, cli, refusal):
    command = ("--config", config("coda_prompt", max_epochs=3, optimizer="sgd"), "--output=out")
    assert "lower the learning rate" in refusal(*command, "--set=init_lr=1e37")
    assert cli(*command)[0] == 0
