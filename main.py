"""The command line. A command imports what it needs when it runs, so `--help` does not wait for torch."""

import argparse
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hcsoinn.utils.config.files import read_config, read_overrides
from hcsoinn.utils.errors import UserError

if TYPE_CHECKING:
    from hcsoinn.models.settings import Settings
    from hcsoinn.utils.machine import Machine


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")

    def add_settings_options(self) -> None:
        self.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a config key")

    def add_data_options(self) -> None:
        self.add_argument("--data-root", type=Path, default="data", metavar="DIR", help="where named data sets are")

    def add_machine_options(self) -> None:
        self.add_argument("--device", metavar="D", help="cpu, cuda or a GPU's index (default: the best one present)")
        self.add_argument("--workers", type=count, metavar="N", help="processes that decode images")


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError
    return int(text)


def choose_machine(args: argparse.Namespace, settings: "Settings", ignored: list[str]) -> "Machine":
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
    parser.add_machine_options()
    args = parser.parse_args(argv)
    keys, overrides = read_config(args.config), read_overrides(args.set)

    from hcsoinn.models.factory import make_settings, quick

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

    Experiment(settings, choose_machine(args, settings, ignored), args.data_root).run(args.output)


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

    from hcsoinn.models.export import export_features
    from hcsoinn.models.factory import make_settings

    settings, ignored = make_settings(keys)
    export_features(settings, choose_machine(args, settings, ignored), args.data_root, args.out)


def report(argv: list[str]) -> None:
    """Make one table and plots of any finished runs."""
    parser = command_parser("report")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="searched for results.json, at any depth")
    parser.add_argument("--output", type=Path, metavar="DIR", help="where the files go (default: under logs/)")
    args = parser.parse_args(argv)

    from hcsoinn.utils.report.compare import compare_runs

    compare_runs(args.runs, args.output)


COMMANDS = {"embed": embed, "report": report}


def command_parser(name: str) -> Parser:
    return Parser(prog=f"{Path(sys.argv[0]).name} {name}", description=COMMANDS[name].__doc__)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for library in ("timm", "huggingface_hub.utils._http"):  # their faults reach the user as our one line
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        if argv and argv[0] in COMMANDS:
            COMMANDS[argv[0]](argv[1:])
        else:
            run(argv)
    except (UserError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
