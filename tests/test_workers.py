"""The processes that decode images, and the memory of a training pass."""

import os
import platform
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from torch.testing import assert_close

from hcsoinn.utils.data.dataset import Split
from hcsoinn.utils.data.images import open_image
from hcsoinn.utils.data.loader import PRELOAD, Loader
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.data.workers import Workers, shared_workers
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from tests.helpers import ROOT

BATCHES = np.arange(24).reshape(8, 3)


def started(workers):
    workers.start(wait=True)
    assert len(workers.ready) == 2
    return workers


@pytest.fixture
def workers(monkeypatch):
    """Those of a machine with two. The caller waits until a job is done, so that it takes none for itself."""
    workers, submit = started(shared_workers(2, PRELOAD)), Workers._submit
    workers.answers = []

    def submit_and_wait(self, job):
        future, _ = submit(self, job)
        workers.answers.append(future.result(300))
        return future, job

    monkeypatch.setattr(Workers, "_submit", submit_and_wait)
    return workers


@pytest.fixture
def split(pictures):
    paths = np.array([str(path) for path in sorted(pictures.glob("train/*/*.png"))], dtype=object)
    return Split(paths, np.arange(len(paths), dtype=np.int32), open_image)


def loader(split, workers):
    return Loader(split, Preprocessing(size=32), Machine(torch.device("cpu"), workers))


@pytest.mark.parametrize("augment", [False, True])
def test_nested_and_abandoned_passes_give_what_no_workers_give(workers, split, augment):
    def passes(count):
        torch.manual_seed(0)
        load = loader(split, count)
        outer, abandoned = load(BATCHES, augment), load(BATCHES[::-1], augment)
        return [next(outer), next(abandoned), *load(BATCHES + 5, augment, start=2), *outer], torch.rand(1)

    ours, plain = passes(2), passes(0)
    assert_close(ours, plain, atol=0, rtol=0, check_stride=True)
    assert ours[0][0][1].dtype == torch.int64
    assert len(workers.answers) >= 15
    assert None not in workers.answers


def test_workers_start_once_and_are_sent_a_batch_at_a_time(workers, split, monkeypatch):
    sizes, results = [], workers.results
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(workers, "results", lambda jobs: results(sizes.append(len(job.args[0])) or job for job in jobs))
    for part in (split, split.take(np.arange(30))):
        list(loader(part, 2)(BATCHES))
    assert sizes == [3] * 16


def test_workers_have_our_pillow_settings(workers, tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("notes", "a" * (2 << 20), zip=True)  # above Pillow's own limit
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png", pnginfo=notes)
    list(loader(Split(np.array([str(tmp_path / "a.png")]), np.zeros(1, int), open_image), 2)(np.zeros((2, 1), int)))
    assert [answer is not None for answer in workers.answers] == [True, True]


def test_a_workers_error_is_raised_by_the_caller_and_the_worker_goes_on(workers, split):
    split.items[4] = "gone.png"
    with pytest.raises(UserError, match=r"^gone\.png: cannot be read[^\n]*$"):
        list(loader(split, 2)(BATCHES))
    assert set(workers.results([os.getpid] * 4)) <= {process.pid for process in workers.processes}


def test_the_caller_does_what_cannot_be_sent(workers):
    assert list(workers.results([lambda: 1, partial(abs, -2)])) == [1, 2]


def test_workers_start_when_the_work_has_proved_long(monkeypatch):
    workers = Workers(2, ("os",))
    monkeypatch.setattr("hcsoinn.utils.data.workers.PATIENCE", 3600)
    assert set(workers.results([os.getpid] * 20)) == {os.getpid()}
    assert not workers.processes
    monkeypatch.setattr("hcsoinn.utils.data.workers.PATIENCE", 0)
    deadline = time.monotonic() + 300
    pids = workers.results(os.getpid for _ in iter(lambda: time.monotonic() < deadline, False))
    assert next(pid for pid in pids if pid != os.getpid()) in workers.ready
    workers.close()


def test_a_pass_outlives_its_workers():
    workers = started(Workers(2, ("os",)))
    results = workers.results(partial(abs, -number) for number in range(50))
    first = next(results)
    workers.close()
    assert [first, *results] == list(range(50))


UNGUARDED_SCRIPT = """
import time
from functools import partial
from hcsoinn.utils.data.workers import Workers
workers = Workers(2, ("os",))
workers.start(wait=True)
try:
    print(*workers.ready, flush=True)
    list(workers.results([partial(time.sleep, 0.05)] * 10_000))
except KeyboardInterrupt:
    pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_workers_end_quietly_with_the_program(name, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    program = subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    pids = program.stdout.readline().decode().split()
    assert [Path("/proc", pid).exists() for pid in pids] == [True, True]
    os.killpg(program.pid, signal.Signals[name])  # as a terminal does
    assert program.communicate(timeout=120) == (b"", b"")  # standard error closes only when the workers have ended


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
def test_a_training_pass_reuses_its_memory_and_then_gives_it_back(split):
    def resident_mb():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    def freed_mb():
        block = torch.ones(200 << 20, dtype=torch.uint8)
        held = resident_mb()
        del block
        return held - resident_mb()

    load = loader(split, 0)
    for _ in load(BATCHES[:1], augment=True):
        list(load(BATCHES[:1], augment=True))  # the end of an inner pass changes nothing
        assert freed_mb() < 50
        during = resident_mb()
    assert during - resident_mb() > 150
