"""The command line of every table and figure: run what is missing, skip what is finished, and show the result."""

import argparse
import sys
import traceback
from pathlib import Path

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.trainer import Experiment
from hcsoinn.utils.config.arguments import Parser, choose_machine
from hcsoinn.utils.config.files import read_overrides
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.plots import save_figure
from hcsoinn.utils.storage import run_folder

from . import ablation, accuracy, drift, rehearsal, sweeps, timing, tsne
from .runs import BASELINES, DATASETS, Recipe, Run
from .study import Study

STUDIES = {
    study.name: study
    for study in (
        *(accuracy.Table1(), accuracy.Table2(), timing.Table3(), timing.Table4(), ablation.Table5()),
        *(accuracy.Table6(), rehearsal.Table7(), ablation.Table8()),
        *(drift.Figure1(), tsne.Figure3(), sweeps.Figure4(), sweeps.Figure5()),
    )
}


def parse(argv: list[str]) -> argparse.Namespace:
    study = STUDIES.get(argv[0]) if argv else None
    parser = Parser(prog="scripts/reproduce.sh", description=study.title if study else __doc__)
    parser.add_argument("study", choices=STUDIES)
    methods = study.suited if study else BASELINES
    parser.add_argument("--method", nargs="+", action="extend", choices=methods, help="in place of the paper's")
    parser.add_argument("--dataset", nargs="+", action="extend", choices=DATASETS, help="in place of the paper's")
    parser.add_argument("--quick", action="store_true", help="scale every run down, as main.py --quick does")
    parser.add_argument("--as-published", action="store_true", help="use the configs in exps/paper where there is one")
    parser.add_argument("--output", type=Path, default="logs", metavar="DIR", help="where all goes (default: logs)")
    parser.add_argument("--dry-run", action="store_true", help="check the configs, list the runs, and stop")
    parser.add_settings_options()
    parser.add_data_options()
    parser.add_machine_options()
    return parser.parse_args(argv)


def reproduce(args: argparse.Namespace) -> int:
    study = STUDIES[args.study]
    datasets, methods = dict.fromkeys(args.dataset or study.datasets), dict.fromkeys(args.method or study.methods)
    runs = [run for dataset in datasets for method in methods for run in study.runs(dataset, method)]
    for run in runs:
        run.configure(Recipe(read_overrides(args.set), args.quick, args.as_published))
    if args.dry_run:
        print(*(run.title for run in runs), sep="\n")
        return 0

    machine = choose_machine(args, runs[0].settings.device, [])
    folder = args.output / "paper"
    folder.mkdir(parents=True, exist_ok=True)
    for number, run in enumerate(runs, start=1):
        print(f"\n=== Run {number} of {len(runs)}: {run.title}", flush=True)
        try:
            execute(run, study.watcher, machine, args.data_root, args.output)
        except (UserError, OSError) as error:
            print(f"error: {run.title}:", *str(error).splitlines(), file=sys.stderr)
        except Exception:  # such as a GPU out of memory, which need not cost the other runs their night
            traceback.print_exc()

    show(study, runs, folder, f"{study.name}{'-as-published' * args.as_published}{'-quick' * args.quick}")
    return 0 if all(run.seeds for run in runs) else 1


def execute(run: Run, watcher: type[Callback] | None, machine: Machine, data_root: Path, output: Path) -> None:
    """A watched run has other heads and results than its config's, so it has a folder apart."""
    experiment = Experiment(run.settings, machine, data_root, watcher)
    output = output / "paper" / watcher.__name__.lower() if watcher else output
    place = run_folder.default_output(experiment.config, experiment.digests).relative_to("logs")
    run.seeds = experiment.run(output / place)


def show(study: Study, runs: list[Run], folder: Path, name: str) -> None:
    table, suffixes = study.table(runs), "md,csv,tex"
    table.save(folder, name)
    if (finished := [run for run in runs if run.seeds]) and (picture := study.picture(finished)):
        save_figure(picture, folder / f"{name}.png")
        suffixes = f"png,{suffixes}"
    print(f"\n{study.title}\n\n{table.markdown()}\n\nWritten to {folder / name}.{{{suffixes}}}")


def main(argv: list[str]) -> int:
    try:
        return reproduce(parse(argv))
    except (UserError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
