"""The command line. A command imports what it needs when it runs, so `--help` and mistakes do not wait for torch."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hcsoinn.models.saved import commands as saved
from hcsoinn.utils.config.arguments import Parser, choose_machine, ignored_notice
from hcsoinn.utils.config.files import read_config, read_overrides
from hcsoinn.utils.errors import UserError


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

    from hcsoinn.models.engine.registry import make_settings, quick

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

    with choose_machine(args, settings.device, ignored).in_use() as machine:
        Experiment(settings, machine, args.data_root).run(args.output, args.resume)


def embed(argv: list[str]) -> None:
    """Save a data set's frozen features, to run SimpleCIL on them in seconds."""
    parser = Parser.of(embed)
    parser.add_argument("dataset", metavar="DATASET", help="a data set's name, or an image folder")
    parser.add_argument("out", type=Path, metavar="OUT.npz")
    parser.add_settings_options()
    parser.add_data_options()
    parser.add_machine_options()
    args = parser.parse_args(argv)
    keys: dict[str, Any] = read_overrides(args.set) | {"model_name": "simplecil", "dataset": args.dataset}

    from hcsoinn.models.engine.registry import make_settings

    settings, ignored = make_settings(keys)

    from hcsoinn.models.engine.feature_file import export_features

    with choose_machine(args, settings.device, ignored).in_use() as machine:
        export_features(settings, machine, args.data_root, args.out)


def report(argv: list[str]) -> None:
    """Make one table and plots of any finished runs."""
    parser = Parser.of(report)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="searched for results.json, at any depth")
    parser.add_argument("--output", type=Path, metavar="DIR", help="where the files go (default: under logs/)")
    args = parser.parse_args(argv)

    from hcsoinn.utils.report.compare import compare_runs

    compare_runs(args.runs, args.output)


COMMANDS: dict[str, Callable[[list[str]], int | None]] = {
    command.__name__: command for command in (*saved.COMMANDS, embed, report)
}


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
