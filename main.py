"""The command line. A command imports what it needs when it runs, so `--help` and mistakes do not wait for torch."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

from hcsoinn import __version__
from hcsoinn.models.saved import commands as saved
from hcsoinn.utils.config.arguments import Parser, choose_machine, ignored_notice
from hcsoinn.utils.config.files import read_config, read_overrides
from hcsoinn.utils.errors import UserError, one_line, suggest

EMBED_KEYS = (
    *("backbone_type", "backbone_weights", "preprocessing", "image_size", "precision", "device"),
    *("max_classes", "train_per_class", "test_per_class"),
)


def run(argv: list[str]) -> None:
    """Learn a data set's classes task by task, and compare the heads after each."""
    others = "\n".join(f"  {name:10}{command.__doc__}" for name, command in COMMANDS.items())
    epilog = f"other commands, each with its own --help:\n{others}"
    parser = Parser(description=run.__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=f"hcsoinn {__version__}")
    parser.add_argument("--config", required=True, metavar="FILE", help="a JSON file, or a shipped one, such as demo")
    parser.add_settings_options()
    parser.add_data_options()
    parser.add_argument("--output", type=Path, metavar="DIR", help="where the results go (default: under logs/)")
    parser.add_argument("--quick", action="store_true", help="scale down: ViT-Tiny, a few small images, one epoch")
    parser.add_argument("--dry-run", action="store_true", help="check the config, print it resolved, and stop")
    parser.add_argument("--resume", action="store_true", help="go on from the last epoch that a stopped run finished")
    parser.add_argument("--force", action="store_true", help="run again, in place of a finished or stopped run")
    parser.add_machine_options()
    args = parser.parse_args(argv)
    keys, overrides = read_config(args.config), read_overrides(args.set)
    if args.resume and args.force:
        parser.error("--resume goes on with a run and --force starts it anew, so give only one")

    from hcsoinn.models.engine.registry import make_settings, quick

    try:
        settings, ignored = make_settings(quick(keys, overrides) if args.quick else keys | overrides)
    except UserError as error:
        raise UserError(f"{args.config}{' with --set' if overrides else ''}: {error}") from None
    if args.dry_run:
        print(settings.model_dump_json(indent=2))
        if ignored:
            print(ignored_notice(ignored), file=sys.stderr)
        return

    from hcsoinn.trainer import Experiment

    with choose_machine(args, settings.device, ignored).in_use() as machine:
        Experiment(settings, machine, args.data_root).run(args.output, args.resume, args.force)


def rescore(argv: list[str]) -> None:
    """Score other heads on the record of a finished run, with no training."""
    parser = Parser.of(rescore)
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="the --output of a run")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="where the results go")
    parser.add_argument("--force", action="store_true", help="replace the results of another rescoring")
    parser.add_settings_options()
    parser.add_device_option()
    args = parser.parse_args(argv)
    keys = read_overrides(args.set)

    from hcsoinn.models.heads.settings import check_head_keys

    check_head_keys(keys)

    from hcsoinn.models.engine import rescore as rescoring
    from hcsoinn.utils.machine import Machine

    with Machine.choose(None, args.device).in_use() as machine:
        rescoring.rescore(args.run, args.output, keys, machine, args.force)


def check(argv: list[str]) -> int:
    """Put a head or a method of your own through the checks that ours pass. It takes seconds, and no download."""
    parser = Parser.of(check)
    parser.add_argument("file", metavar="FILE", help="a .py file that defines a Head or a Learner, or a method's name")
    parser.add_settings_options()
    args = parser.parse_args(argv)
    keys = read_overrides(args.set)

    from hcsoinn.models.engine.checks import check_file

    return 0 if check_file(args.file, keys) else 1


def embed(argv: list[str]) -> None:
    """Save a data set's frozen features, to run SimpleCIL on them in seconds."""
    parser = Parser.of(embed)
    parser.add_argument("dataset", metavar="DATASET", help="a data set's name, or an image folder")
    parser.add_argument("out", type=Path, metavar="OUT.npz")
    parser.add_settings_options()
    parser.add_data_options()
    parser.add_machine_options()
    args = parser.parse_args(argv)
    keys = read_overrides(args.set)

    from hcsoinn.models.engine.registry import make_settings

    fixed = {"model_name": "simplecil", "dataset": args.dataset}
    if refused := [key for key in keys if key not in EMBED_KEYS and (key, keys[key]) not in fixed.items()]:
        hint = suggest(refused[0], EMBED_KEYS) or f"; it takes {', '.join(EMBED_KEYS)}"
        raise UserError(f"embed saves a frozen backbone's features, and cannot honour the key {refused[0]!r}{hint}")
    settings, ignored = make_settings(keys | fixed)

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
    command.__name__: command for command in (rescore, check, *saved.COMMANDS, embed, report)
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for library in ("timm", "huggingface_hub.utils._http"):  # their faults reach the user as our one line
        logging.getLogger(library).setLevel(logging.CRITICAL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal's encoding lacks
    try:
        if argv and argv[0] in COMMANDS:
            if argv[0] != "embed" and "TORCHELASTIC_RUN_ID" in os.environ:
                raise UserError(f"{argv[0]} runs in one process; torchrun is for experiments and embed")
            return COMMANDS[argv[0]](argv[1:]) or 0
        if argv and not argv[0].startswith("-"):
            commands = f"the commands are {', '.join(COMMANDS)}, and an experiment starts with --config FILE"
            raise UserError(f"no command is called {one_line(argv[0], 80)!r}; {commands}")
        run(argv)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print("error:", one_line(str(error)), file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:  # as on a server that was installed only for ONNX files
        print(f"error: this needs the library {error.name}, which is not installed", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
