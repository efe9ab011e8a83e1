"""The command line of every table and figure: run what is missing, skip what is finished, and show the result."""

import argparse
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from easydict import EasyDict

from hcsoinn.models.engine.rescore import Rescoring, finished_seeds
from hcsoinn.models.heads.settings import HeadSettings
from hcsoinn.trainer import Experiment
from hcsoinn.utils.config.arguments import Parser, choose_machine
from hcsoinn.utils.config.code import check_named_again
from hcsoinn.utils.config.defaults import stored_config
from hcsoinn.utils.config.files import read_overrides
from hcsoinn.utils.errors import UserError, one_line
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.plots import save_figure
from hcsoinn.utils.storage.run_folder import RunFolder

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
    if study and study.record:
        parser.add_argument("--run", type=Path, metavar="RUN_DIR", help="read this finished run, and train nothing")
    parser.set_defaults(run=None)
    parser.add_settings_options()
    parser.add_data_options()
    parser.add_machine_options()
    return parser.parse_args(argv)


def reproduce(args: argparse.Namespace) -> int:
    study = STUDIES[args.study]
    datasets, methods = dict.fromkeys(args.dataset or study.datasets), dict.fromkeys(args.method or study.methods)
    runs = [run for dataset in datasets for method in methods for run in study.runs(dataset, method)]
    recipe = Recipe(read_overrides(args.set), args.quick, args.as_published, study.record)
    if args.run:
        stored = stored_config(finished_seeds(args.run)[0].read().config) | {"heads": None}
        check_named_again(stored, recipe.overrides, args.run)
        runs, recipe = runs[:1], replace(recipe, finished=stored)
    for run in runs:
        run.configure(recipe)
    if args.dry_run:
        print(*(run.title for run in runs), sep="\n")
        return 0

    machine = choose_machine(args, runs[0].settings.device, [])
    folder = args.output / "paper"
    folder.mkdir(parents=True, exist_ok=True)
    for number, run in enumerate(runs, start=1):
        print(f"\n=== Run {number} of {len(runs)}: {run.title}", flush=True)
        try:
            execute(run, study, machine, args)
        except (UserError, OSError) as error:
            print(f"error: {run.title}:", one_line(str(error)), file=sys.stderr)
        except Exception:  # such as a GPU out of memory, which need not cost the other runs their night
            traceback.print_exc()

    flags = [name for name, given in (("as-published", args.as_published), ("quick", args.quick)) if given]
    show(study, runs, folder, "-".join([study.name, *flags]))
    return 0 if all(run.seeds for run in runs) else 1


def execute(run: Run, study: Study, machine: Machine, args: argparse.Namespace) -> None:
    if study.record:
        keys = run.settings.model_dump(mode="json", include=set(HeadSettings.model_fields))
        keys["heads"] = study.rescored_heads(run)
        seeds = finished_seeds(args.run) if args.run else recorded_seeds(run, machine, args.data_root, args.output)
        run.seeds = [EasyDict(Rescoring(seed, keys).results(machine, study.analysis)) for seed in seeds]
        return
    experiment = Experiment(run.settings, machine, args.data_root, study.analysis)
    # An analysis may change a run's heads, so its runs are kept apart.
    root = args.output / "paper" / study.analysis.__name__.lower() if study.analysis else args.output
    run.seeds = experiment.run(experiment.default_output(root))


def recorded_seeds(run: Run, machine: Machine, data_root: Path, root: Path) -> list[RunFolder]:
    """The run's folders, once it has finished. A record of every image serves whichever heads its run had."""
    experiment = Experiment(run.settings, machine, data_root)
    whole = replace(experiment.request, today=experiment.describe(run.settings.model_copy(update={"record": "all"})))
    for output in whole.outputs_of(root, ignored=[*HeadSettings.model_fields, "the content of heads"]):
        seeds = [RunFolder(output / f"seed_{seed}") for seed in run.settings.seed]
        if all(seed.is_finished() for seed in seeds):
            print(f"Reading the record of {output}")
            return seeds
    output = experiment.default_output(root)
    lost_record = any(experiment.request.differences(seed) == ["record"] for seed in RunFolder.all_in(output))
    experiment.run(output, force=lost_record)
    return [RunFolder(output / f"seed_{seed}") for seed in run.settings.seed]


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
        print("error:", one_line(str(error)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
