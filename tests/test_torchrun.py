"""Two real processes, on gloo, against one."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hcsoinn.models.engine.registry import make_settings
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.storage.run_folder import read_results
from tests import processes
from tests.helpers import ON_SIX_BLOCKS, ROOT, as_options, needs_cuda, write_config
from tests.test_methods import BASELINES, EVERY_HEAD
from tests.torchrun_cases import outcome

LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
MEMORY = {"memory_size": 12, "memory_per_class": 2}  # fewer than the images; the methods without one ignore it
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def torchrun(*argv, count=2):
    done = subprocess.run(
        [*LAUNCHER, "--standalone", f"--nproc-per-node={count}", *map(str, argv)],
        cwd=ROOT,
        env=ONE_THREAD,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def cases(tiny, small):
    """Batches of 11 are shared unevenly, and the second task's last one has a single image.

    SGD, since Adam turns the rounding of a gradient near zero into a whole step.
    """
    found = {}
    for name in BASELINES:
        keys = tiny | small | MEMORY | EVERY_HEAD | ON_SIX_BLOCKS.get(name, {}) | {"model_name": name}
        wishes = {"batch_size": 11, "max_epochs": 1, "optimizer": "sgd", "exp_threshold": 0.0, "detect_batch_size": 11}
        known = type(make_settings(keys)[0]).model_fields
        found[name] = keys | {key: value for key, value in wishes.items() if key in known}
    return found


@pytest.fixture(scope="module")
def shared(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    write_config(folder / "cases.json", cases)
    torchrun("-m", "tests.torchrun_cases", folder)
    return folder


@pytest.mark.parametrize("name", BASELINES)
def test_two_processes_train_embed_and_score_as_one_does(cases, shared, name):
    first, second = (torch.load(shared / f"{name}-{rank}.pt") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    alone = outcome(cases[name])
    assert_close(first.pop("scores"), alone.pop("scores"), atol=5e-4, rtol=0)  # whitening magnifies rounding
    assert_close(first, alone, atol=2e-5, rtol=1e-4)


def test_semas_blocks_grew(shared):
    assert "branches.4.experts.2.router.weight" in torch.load(shared / "sema-1.pt")["learned"]


def test_a_run_that_one_process_began_is_finished_by_two_and_written_once(cli, cases, tmp_path):
    argv = ["--config", write_config(tmp_path / "c.json", cases["coda_prompt"]), "--output"]
    assert cli(*argv, tmp_path / "one")[0] == 0
    stopped = processes.start(processes.killed, [*argv, tmp_path / "two"], tmp_path / "two", 1, "os.rename .model.json")
    assert processes.status_of(stopped) < 0

    output = torchrun("main.py", *argv, tmp_path / "two", "--resume")
    assert output.count("Resuming after task 1") == output.count("Accuracy on 6 classes") == 1
    one, two = (read_results(tmp_path / name / "seed_1/results.json") for name in ("one", "two"))
    assert (one.environment.processes, two.environment.processes) == (1, 2)
    assert two.heads["HC-SOINN+STAR"] == one.heads["HC-SOINN+STAR"]
    assert cli("rescore", tmp_path / "two", "--output=again")[0] == 0
    assert read_results(tmp_path / "again/seed_1/results.json").heads == two.heads


def test_two_machines_need_no_shared_disk(cli, cases, tmp_path):
    """A machine here is a launcher with a working folder of its own."""
    config = write_config(tmp_path / "c.json", cases["cllora"])
    assert cli("--config", config, "--output", tmp_path / "one")[0] == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [*LAUNCHER, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    work, nodes = [ROOT / "main.py", "--config", config, "--output", "run"], []
    for rank in "01":
        (tmp_path / rank).mkdir()
        nodes.append(subprocess.Popen([*launch, f"--node-rank={rank}", *work], cwd=tmp_path / rank, env=ONE_THREAD))
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    one, two = (read_results(tmp_path / name / "seed_1/results.json") for name in ("one", "0/run"))
    assert two.environment.processes == 2
    assert two.heads["HC-SOINN+STAR"] == one.heads["HC-SOINN+STAR"]
    assert not any((tmp_path / "1").iterdir())


def test_features_are_exported_in_shards(cli, small, pictures, tmp_path):
    assert cli("embed", pictures, tmp_path / "one.npz", *as_options(small))[0] == 0
    torchrun("main.py", "embed", pictures, tmp_path / "two.npz", *as_options(small))
    with np.load(tmp_path / "one.npz") as one, np.load(tmp_path / "two.npz") as two:
        for key in ("train_features", "test_features", "train_labels"):
            np.testing.assert_allclose(two[key], one[key], atol=1e-5)


@pytest.mark.parametrize(
    ("configured", "expected"), [(None, "cuda:1"), (["cuda:0"], "cuda:1"), (["cuda:0", "cuda:3"], "cuda:3")]
)
def test_each_process_takes_a_gpu_of_its_own(monkeypatch, configured, expected):
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert str(Machine.choose(configured).device) == expected


def test_learn_refuses_to_be_one_of_many(refusal, monkeypatch, pictures):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    assert "one process" in refusal("learn", "model", pictures)


@needs_cuda
def test_a_run_goes_through_nccl(cases, tmp_path):
    config = write_config(tmp_path / "c.json", cases["sema"] | {"device": "cuda"})
    torchrun("main.py", "--config", config, "--output", tmp_path / "run", count=torch.cuda.device_count())
    assert read_results(tmp_path / "run/seed_1/results.json").heads["HC-SOINN+STAR"].last > 80
