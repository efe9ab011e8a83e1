"""Commands in real processes, which can be killed, held or starved of disk at a chosen moment.

They are forked from one server that has imported PyTorch already, so each starts in an instant.
"""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np

from hcsoinn import load
from hcsoinn.main import main

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["pytest", "timm", "sklearn.datasets", "matplotlib.figure", "hcsoinn.trainer"])


def start(target, *args):
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def status_of(process):
    process.join(300)
    return process.exitcode


def _main(argv):
    sys.exit(main([str(word) for word in argv]))


def _before_changes(folder, act):
    """Call `act` with the file's name before each file under the folder is written, renamed or removed."""

    def hook(event, args):
        changes = event in ("os.rename", "os.remove") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if changes and str(args[0]).startswith(str(folder)):
            act(f"{event} {Path(args[0]).name}")

    sys.addaudithook(hook)


def killed(argv, folder, count, words=""):
    """Die by SIGKILL just before the `count`th change in the folder that has these words."""
    seen = []

    def act(change):
        if words in change:
            seen.append(change)
        if len(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    _before_changes(folder, act)
    _main(argv)


def held(argv, folder, words, arrived, released):
    """Wait just before the first change that has these words."""

    def act(change):
        if words in change:
            arrived.set()
            released.wait(300)

    _before_changes(folder, act)
    _main(argv)


def starved(argv, max_bytes, errors):
    """Let no file grow past a size: the system then fails a write half way, as on a full disk."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    _main(argv)


def scored(model, images, out):
    """Save every head's scores, working from the folder of `out`."""
    os.chdir(out.parent)
    model, scores = load(model, device="cpu"), {}
    for head in model.heads:
        model.head = head
        scores[head] = model.scores(images)
    np.savez(out, **scores)


def starve(argv, max_bytes):
    """The one line of a command that must fail."""
    reader, writer = context.Pipe(duplex=False)
    assert status_of(start(starved, argv, max_bytes, writer)) == 2
    (line,) = os.read(reader.fileno(), 1 << 16).decode().splitlines()
    return line
