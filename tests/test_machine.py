"""What is asked of CUDA and NCCL, with stand-ins for both."""

import pytest
import torch
import torch.distributed as dist

from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine


def test_gpus_that_cuda_cannot_use_do_not_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    machine = Machine.choose(["cuda:0"])
    assert (machine.device.type, machine.workers) == ("cpu", 0)
    assert "running on cpu" in machine.notice
    with pytest.raises(UserError, match="can use 0 GPUs"):
        Machine.choose(None, "cuda")


def test_a_single_process_makes_its_gpu_the_current_one(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    with Machine(torch.device("cuda:1"), 0).in_use():
        assert chosen == [1]


@pytest.mark.parametrize(("device", "index"), [("cuda", 0), ("cuda:3", 3)])
def test_nccl_is_told_its_gpu_and_waits_for_hours(monkeypatch, device, index):
    given = {}
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: given.update(options, backend=backend))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    with Machine(torch.device(device), 0).in_use():
        assert (given["backend"], given["device_id"]) == ("nccl", torch.device("cuda", index))
        assert given["timeout"].total_seconds() > 2 * 3600


def test_too_many_workers_are_refused():
    with pytest.raises(UserError, match="--workers 10000: at most"):
        Machine.choose(["cpu"], workers=10_000)
