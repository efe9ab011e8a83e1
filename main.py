"""The command line. A command imports what it needs when it runs, so `--help` and mistakes do not wait for torch."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hcsoinn.utils.config.files import read_config, read_overrides
from hcsoinn.utils.errors import UserError

if TYPE_CHECKING:
    from hcsoinn.models.saved.model import Model
    from hcsoinn.models.settings import Settings
    from hcsoinn.utils.machine import Machine

LABELLED = "a folder of class folders, or a CSV of path,label"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")

    def add_settings_options(self) -> None:
        self.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a config key")

    def add_data_options(self) -> None:
        self.add_argument("--data-root", type=Path, default="data", metavar="DIR", help="where named data sets are")

    def add_model_options(self) -> None:
        self.add_argument("model", type=Path, metavar="MODEL_DIR", help="made by learn, or the model/ of a run")
        self.add_argument("--head", metavar="NAME", help="which of the model's heads answers (default: its best)")
        self.add_settings_options()
        self.add_device_option()

    def add_device_option(self) -> None:
        self.add_argument("--device", metavar="D", help="cpu, cuda or a GPU's index (default: the best one present)")

    def add_machine_options(self) -> None:
        self.add_device_option()
        self.add_argument("--workers", type=count, metavar="N", help="processes that decode images")


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise ValueError
    return int(text)


def load_model(args: argparse.Namespace) -> Model:
    changes = read_overrides(args.set)

    from hcsoinn.models.saved.model import load

    return load(args.model, args.head, args.device, changes)


def choose_machine(args: argparse.Namespace, settings: Settings, ignored: list[str]) -> Machine:
    from hcsoinn.utils.machine import Machine

    machine = Machine.choose(settings.device, args.device, args.workers)
    for notice in filter(None, (ignored_notice(ignored), machine.notice)):
        print(notice)
    return machine


def ignored_notice(keys: list[str]) -> str:
    return f"These keys have no effect: {', '.join(keys)}" if keys else ""


def run(argv: list[str]) -> None:
    """Learn a data set's classes task by task, and compare the heads after each."""
    others = "\n".join(f"  {name:10}{command.__doc__}" for name, command in COMMANDS.items())
    epilog = f"other commands, each with its own --help:\n{others}"
    parser = Parser(description=run.__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", required=True, metavar="FILE", help="a JSON file, or a shipped one, such as demo")
    parser.add_settings_options()
    parser.add_data_options()
    parser.add_argument("--output", type=Path, metavar="DIR", help="where the results go (default: under logs/)")
    parser.add_argument("--quick", action="store_true", help="scale down: ViT-Tiny, a few small images, one epoch")
    parser.add_argument("--dry-run", action="store_true", help="check the config, print it resolved, and stop")
    parser.add_argument("--resume", action="store_true", help="go on from the last task that a stopped run finished")
    parser.add_machine_options()
    args = parser.parse_args(argv)
    keys, overrides = read_config(args.config), read_overrides(args.set)

    from hcsoinn.models.methods import make_settings, quick

    try:
        settings, ignored = make_settings((quick(keys) if args.quick else keys) | overrides)
    except UserError as error:
        raise UserError(f"{args.config}{' with --set' * bool(overrides)}: {error}") from None
    if args.dry_run:
        print(settings.model_dump_json(indent=2))
        if ignored:
            print(ignored_notice(ignored), file=sys.stderr)
        return

    from hcsoinn.trainer import Experiment

    with choose_machine(args, settings, ignored).in_use() as machine:
        Experiment(settings, machine, args.data_root).run(args.output, args.resume)


def learn(argv: list[str]) -> None:
    """Make a model from your own images, or teach one new classes and more images of known ones."""
    parser = command_parser("learn")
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

    from hcsoinn.models.saved.teaching import Lesson

    lesson = Lesson(args.model, args.images, keys)
    with choose_machine(args, lesson.settings, lesson.ignored).in_use() as machine:
        lesson.teach(machine)


def predict(argv: list[str]) -> int:
    """Name the class of each image."""
    parser = command_parser("predict")
    parser.add_model_options()
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="files, and folders at any depth")
    parser.add_argument("--top-k", type=positive, default=1, metavar="K", help="classes for each image (default: 1)")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write path,rank,label,score in place of the table")
    args = parser.parse_intermixed_args(argv)

    from hcsoinn.models.saved.inference import predict_files

    return 0 if predict_files(load_model(args), args.images, args.top_k, args.csv) else 2


def evaluate(argv: list[str]) -> None:
    """Measure a model on labelled images: accuracy by class, and a confusion matrix."""
    parser = command_parser("evaluate")
    parser.add_model_options()
    parser.add_argument("images", type=Path, metavar="IMAGES", help=LABELLED)
    parser.add_argument("--plot", type=Path, default="confusion.png", metavar="FILE", help="default: %(default)s")
    args = parser.parse_args(argv)

    from hcsoinn.models.saved.inference import evaluate_files

    evaluate_files(load_model(args), args.images, args.plot)


def embed(argv: list[str]) -> None:
    """Save a data set's frozen features, to run SimpleCIL on them in seconds."""
    parser = command_parser("embed")
    parser.add_argument("dataset", metavar="DATASET", help="a data set's name, or an image folder")
    parser.add_argument("out", type=Path, metavar="OUT.npz")
    parser.add_settings_options()
    parser.add_data_options()
    parser.add_machine_options()
    args = parser.parse_args(argv)
    keys: dict[str, Any] = read_overrides(args.set) | {"model_name": "simplecil", "dataset": args.dataset}

    from hcsoinn.models.methods import make_settings

    settings, ignored = make_settings(keys)

    from hcsoinn.models.export import export_features

    with choose_machine(args, settings, ignored).in_use() as machine:
        export_features(settings, machine, args.data_root, args.out)


def report(argv: list[str]) -> None:
    """Make one table and plots of any finished runs."""
    parser = command_parser("report")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="searched for results.json, at any depth")
    parser.add_argument("--output", type=Path, metavar="DIR", help="where the files go (default: under logs/)")
    args = parser.parse_args(argv)

    from hcsoinn.utils.report.compare import compare_runs

    compare_runs(args.runs, args.output)


COMMANDS: dict[str, Callable[[list[str]], int | None]] = {
    command.__name__: command for command in (learn, predict, evaluate, embed, report)
}


def command_parser(name: str) -> Parser:
    return Parser(prog=f"{Path(sys.argv[0]).name} {name}", description=COMMANDS[name].__doc__)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for library in ("timm", "huggingface_hub.utils._http"):  # their faults reach the user as our one line
        logging.getLogger(library).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="PIL")  # large photographs and odd EXIF, which it reads all the same
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal's encoding lacks
    try:
        if argv and argv[0] in COMMANDS:
            if argv[0] != "embed" and "TORCHELASTIC_RUN_ID" in os.environ:
                raise UserError(f"{argv[0]} runs in one process; torchrun is for experiments and embed")
            return COMMANDS[argv[0]](argv[1:]) or 0
        run(argv)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
