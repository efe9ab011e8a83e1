"""The `report` command: any finished runs as one table and plots. The seeds of an experiment are averaged."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from easydict import EasyDict

from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report import plots
from hcsoinn.utils.report.log import log
from hcsoinn.utils.report.tables import Number, Table
from hcsoinn.utils.storage import run_folder
from hcsoinn.utils.storage.files import digest
from hcsoinn.utils.storage.identity import HEAD_CODE, Description, differences


def compare_runs(run_dirs: Sequence[Path], output: Path | None = None) -> None:
    """Print the table, and write it with the accuracy curves and each experiment's accuracy matrices."""
    grouped = group_seeds(find_results(run_dirs))
    experiments = dict(zip(titles([runs[0] for runs in grouped]), grouped, strict=True))
    output = output or Path("logs", "reports", digest(grouped))
    output.mkdir(parents=True, exist_ok=True)

    table = summary(experiments)
    table.save(output, "table")
    plots.save_figure(plots.curves(experiments), output / "curves.png")
    for number, (title, runs) in enumerate(experiments.items(), start=1):
        plots.save_figure(plots.matrices(title, runs), output / f"matrix_{number}.png")
    log.info(f"{table.markdown()}\n\nThe table as Markdown, CSV and LaTeX, and the plots: {output}")


def find_results(run_dirs: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for folder in run_dirs:
        paths = [folder] if folder.is_file() else sorted(folder.rglob(run_folder.FILE))
        paths = [path for path in paths if path.parent.name != run_folder.REPLACED or folder in (path, path.parent)]
        if not paths:
            fault = f"holds no finished run (no {run_folder.FILE})" if folder.exists() else "no such folder"
            raise UserError(f"{folder}: {fault}")
        found |= {path.resolve(): path for path in paths}
    return list(found.values())


def group_seeds(paths: Sequence[Path]) -> list[list[EasyDict]]:
    """The runs of each experiment. A seed counts once, as a repeat would shrink the standard deviation."""
    experiments: dict[str, dict[int, EasyDict]] = defaultdict(dict)
    for path in paths:
        run = run_folder.read_results(path)
        seeds = experiments[digest([Description(run.config, run.digests).identity(), list(run.heads)])]
        if seeds.setdefault(run.config.seed[0], run) is not run:
            log.info(f"Left out {path}, which repeats seed {run.config.seed[0]} of an earlier run.")
    return [list(seeds.values()) for seeds in experiments.values()]


def titles(runs: Sequence[EasyDict]) -> list[str]:
    """Each experiment's method and data set, and the keys that tell it from its namesakes."""
    names = [plots.describe(run) for run in runs]
    keys = [Description(run.config, run.digests).identity() for run in runs]
    found: list[str] = []
    for name, own in zip(names, keys, strict=True):
        namesakes = [other for other_name, other in zip(names, keys, strict=True) if other_name == name]
        differing = dict.fromkeys(key for other in namesakes for key in differences(own, other))
        # The heads have a column of their own, and a digest says little beside a key that differs.
        shown = [key for key in differing if key != "heads" and key != HEAD_CODE]
        telling = [key for key in shown if key.isidentifier()] or [key for key in shown if key in own]
        title = ", ".join([name, *(f"{key}={_as_set(own.get(key))}" for key in telling)])
        found.append(f"{title} #{len(found) + 1}" if title in found else title)
    return found


def _as_set(value: object) -> str:
    """A value as `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value)


def varied_by_seed(config: Mapping[str, Any]) -> list[str]:
    """What differs between two seeds of a config."""
    varied = {"the class order": config.get("shuffle"), "the training": "init_lr" in config}
    return [name for name, differs in varied.items() if differs]


def seed_notes(config: Mapping[str, Any], n_seeds: int) -> list[str]:
    """What a spread over these seeds stands for."""
    if n_seeds < 2:
        return []
    if not (varied := varied_by_seed(config)):
        return ["The seeds varied nothing, as shuffle is false and nothing trains, so there is no spread to give"]
    fixed_order = "" if config.get("shuffle") else " alone: shuffle is false, so all have the same class order"
    return [f"The seeds varied {' and '.join(varied)}{fixed_order}"]


def over_seeds(values: Sequence[float | None], config: Mapping[str, Any], style: str = ".2f") -> Number:
    """The mean and the spread. Seeds that repeat one class order and one figure have no spread, and not one of zero."""
    number = Number.mean_of(values, style)
    return replace(number, deviation=None) if not config.get("shuffle") and not number.deviation else number


def summary(experiments: dict[str, list[EasyDict]]) -> Table:
    rows: list[list[str | Number]] = []
    notes: list[str] = []
    for title, runs in experiments.items():
        for name in runs[0].heads:
            keys = ("average", "last", "forgetting")
            figures = (over_seeds([run.heads[name][key] for run in runs], runs[0].config) for key in keys)
            rows.append([title, name, Number(len(runs), style="d"), *figures])
        own = [*(note for run in runs for note in run.notes), *seed_notes(runs[0].config, len(runs))]
        notes += [f"{title}. {note}" for note in dict.fromkeys(own)]
    return Table(["Experiment", "Head", "Seeds", "Average", "Last", "Forgetting"], rows, notes)
