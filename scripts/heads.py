"""Compares the heads on frozen features, and prints a Markdown table of last accuracy, stored bytes and time to learn.

    python scripts/heads.py FEATURES.npz... [--device cuda] [--train-per-class N] [--heads NAME...]

`python main.py embed` writes such files. Each head learns a file's classes by itself, in about ten tasks, in the class
order of seed 1993. Its time includes one query after each task, which makes it solve whatever it solves lazily.
"""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hcsoinn import HCSOINN
from hcsoinn.utils.classifiers.base import IncrementalClassifier
from hcsoinn.utils.classifiers.fecam import FeCAM
from hcsoinn.utils.classifiers.ncm import NCM
from hcsoinn.utils.classifiers.ranpac import RanPAC
from hcsoinn.utils.classifiers.slda import SLDA
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.data.dataset import Dataset
from hcsoinn.utils.data.tasks import arrange, class_order, split_classes
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine, Stopwatch
from hcsoinn.utils.report.tables import Number, Table
from hcsoinn.utils.storage.state import count_bytes

type Head = NCM | HCSOINN | IncrementalClassifier

HEADS: dict[str, Callable[[], Head]] = {
    "NCM": NCM,
    "HC-SOINN": partial(HCSOINN, refinement="published"),
    "HC-SOINN-W": partial(HCSOINN, whiten=True),
    "RanPAC": RanPAC,
    "SLDA": SLDA,
    "FeCAM": FeCAM,
}


def read(path: Path, train_per_class: int | None) -> Dataset:
    if path.suffix != ".npz":
        raise UserError(f"{path}: a feature file's name ends in .npz")
    data = load_dataset(str(path), Path())
    return arrange(data, class_order(len(data.class_names), 1993, True), train_per_class, None)


def measure(head: Head, data: Dataset, device: torch.device) -> list[Number]:
    """Accuracy (%) after the last task, megabytes of state, and seconds to learn."""
    train, test = (torch.as_tensor(split.items, device=device) for split in (data.train, data.test))
    labels = torch.as_tensor(data.train.labels, device=device)
    clock, size = Stopwatch(device), math.ceil(len(data.class_names) / 10)
    for classes in split_classes(len(data.class_names), size, size):
        ids = data.train.ids_of(classes)
        with clock("learn"):
            head.partial_fit(train[ids], labels[ids])
            head.class_scores(train[:1])
    accuracy = 100 * np.mean(head.class_scores(test).argmax(dim=1).numpy(force=True) == data.test.labels)
    return [Number(accuracy), Number(count_bytes(head.state()) / 1e6, style=".1f"), Number(clock.seconds["learn"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FEATURES.npz")
    parser.add_argument("--device", help="cpu, cuda or a GPU's index (default: the best one present)")
    parser.add_argument("--train-per-class", type=int, metavar="N", help="learn from at most N samples of a class")
    parser.add_argument("--heads", nargs="+", choices=list(HEADS), default=list(HEADS), help="default: all")
    arguments = parser.parse_args()
    if arguments.train_per_class is not None and arguments.train_per_class < 1:
        parser.error("--train-per-class must be at least 1")
    try:
        machine = Machine.choose(None, arguments.device)
        sets = [(path.stem, read(path, arguments.train_per_class)) for path in arguments.files]
    except (UserError, OSError) as error:
        parser.exit(2, f"{error}\n")

    ones = torch.ones(1, 1, device=machine.device)
    torch.linalg.solve(ones @ ones, ones)  # the device's libraries load here, and not in the first head's time
    rows = [
        [name, head, *measure(HEADS[head](), data, machine.device)] for name, data in sets for head in arguments.heads
    ]
    hardware = machine.describe()
    notes = [f"{hardware['hardware']}, CPU threads: {hardware['threads']}"]
    if arguments.train_per_class:
        notes.append(f"At most {arguments.train_per_class} training samples a class")
    print(Table(["Features", "Head", "Last accuracy (%)", "State (MB)", "Learning (s)"], rows, notes).markdown())


if __name__ == "__main__":
    main()
