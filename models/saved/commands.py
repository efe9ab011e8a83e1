"""The commands of a user's model. Each imports what it needs when it runs, so a mistake does not wait for torch."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from hcsoinn.utils.config.arguments import Parser, choose_machine, positive
from hcsoinn.utils.config.files import read_config, read_overrides

if TYPE_CHECKING:
    from hcsoinn.models.saved.model import Model

LABELLED = "a folder of class folders, or a CSV of path,label"


def add_model_options(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="made by learn, or the model/ of a run")
    parser.add_argument("--head", metavar="NAME", help="which of the model's heads answers (default: its best)")
    parser.add_settings_options()
    parser.add_device_option()


def load_model(args: argparse.Namespace) -> Model:
    changes = read_overrides(args.set)

    from hcsoinn.models.saved.model import load

    return load(args.model, args.head, args.device, changes)


def learn(argv: list[str]) -> None:
    """Make a model from your own images, or teach one new classes and more images of known ones."""
    parser = Parser.of(learn)
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="a new or empty folder, or a model")
    parser.add_argument("images", type=Path, metavar="IMAGES", help=LABELLED)
    parser.add_argument("--config", metavar="FILE", help="a method that trains (default: frozen, with HC-SOINN-W)")
    parser.add_settings_options()
    parser.add_machine_options()
    args = parser.parse_args(argv)
    keys = (read_config(args.config) if args.config else {}) | read_overrides(args.set)

    from hcsoinn.models.saved.keys import new_settings

    if not any(args.model.glob("*")):
        new_settings(keys)  # a mistake shows before torch has loaded

    from hcsoinn.models.saved.learning import Lesson

    lesson = Lesson(args.model, args.images, keys)
    with choose_machine(args, lesson.settings.device, lesson.ignored).in_use() as machine:
        lesson.teach(machine)


def predict(argv: list[str]) -> int:
    """Name the class of each image."""
    parser = Parser.of(predict)
    add_model_options(parser)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="files, and folders at any depth")
    parser.add_argument("--top-k", type=positive, default=1, metavar="K", help="classes for each image (default: 1)")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write path,rank,label,score in place of the table")
    args = parser.parse_intermixed_args(argv)

    from hcsoinn.models.saved.inference import predict_files

    return 0 if predict_files(load_model(args), args.images, args.top_k, args.csv) else 2


def evaluate(argv: list[str]) -> None:
    """Measure a model on labelled images: accuracy by class, and a confusion matrix."""
    parser = Parser.of(evaluate)
    add_model_options(parser)
    parser.add_argument("images", type=Path, metavar="IMAGES", help=LABELLED)
    parser.add_argument("--plot", type=Path, default="confusion.png", metavar="FILE", help="default: %(default)s")
    args = parser.parse_args(argv)

    from hcsoinn.models.saved.inference import evaluate_files

    evaluate_files(load_model(args), args.images, args.plot)


COMMANDS = (learn, predict, evaluate)
