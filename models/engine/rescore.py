"""`rescore`: other heads, or other settings of them, on the record of a finished run. Nothing trains."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from easydict import EasyDict

from hcsoinn.models.engine.callbacks import Callback, Logger
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.record import RecordSource
from hcsoinn.models.engine.registry import code_digests
from hcsoinn.models.heads.settings import HeadSettings
from hcsoinn.utils.config.code import check_named_again
from hcsoinn.utils.config.defaults import stored_config
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report import pilot_lines
from hcsoinn.utils.report.log import log, logging_to
from hcsoinn.utils.report.tables import closing_table
from hcsoinn.utils.storage.identity import CODE, Description
from hcsoinn.utils.storage.run_folder import RunFolder


class Rescoring:
    """One seed of a run under other head keys. Whatever can be refused at once is refused here."""

    def __init__(self, run: RunFolder, keys: Mapping[str, Any]) -> None:
        self.run, self.original = run, run.read()
        if run.is_rescored():
            raise UserError(f"{run.path} holds the results of rescore; give the output of the run that trained")
        if not run.recorded():
            raise UserError(f"{run.path} has no record; run it again with --set record=true")
        config = stored_config(self.original.config)
        own = {key: value for key, value in config.items() if key in HeadSettings.model_fields}
        check_named_again(own, keys, run.path)
        self.settings, self.ignored = HeadSettings.parse(own | dict(keys))
        heads = self.settings.model_dump(mode="json")
        digests = {key: value for key, value in self.original.digests.items() if key != "heads"}
        self.description = Description(config | heads, digests | code_digests(heads))
        # What the run's notes say of its own heads no longer holds.
        self.notes = [note for note in self.original.notes if not note.startswith(tuple(HeadSettings.model_fields))]

    def results(self, machine: Machine, analysis: type[Callback] | None = None) -> dict[str, Any]:
        source = RecordSource(self.run.record, machine.device)
        if source.n_tasks != len(self.original.data.task_sizes):
            raise UserError(f"{self.run.record} holds {source.n_tasks} of the run's tasks; run it again with --force")
        pipeline = Pipeline(source, self.settings)
        callbacks = [kind(pipeline) for kind in (Logger, analysis) if kind]
        pipeline.run(source.task_data(), callbacks)
        heads = pipeline.summary(source.image_bytes)
        pilot_lines.log_end(heads, self.description.config["print_forget"])
        return {
            **self.original,
            **self.description._asdict(),
            "notes": self.notes + self.settings.head_caveats(),
            "heads": heads,
            "seconds": pipeline.seconds(),
            "rescored": True,
            **({"findings": callbacks[-1].findings} if analysis else {}),
        }


def finished_seeds(run_dir: Path) -> list[RunFolder]:
    """Of a run's output, or the one seed whose folder is given."""
    folders = [RunFolder(run_dir), *RunFolder.all_in(run_dir)]
    if finished := [folder for folder in folders if folder.is_finished()]:
        for folder in folders[1:]:
            if not folder.is_finished():
                log.warning(f"{folder.path} has not finished, and is left out")
        return finished
    if not run_dir.is_dir():
        raise UserError(f"{run_dir}: no such folder")
    raise UserError(f"{run_dir} holds no finished run; give the folder that holds seed_<n>/results.json")


def rescore(
    run_dir: Path, output: Path, keys: Mapping[str, Any], machine: Machine, force: bool = False
) -> list[EasyDict]:
    """The results of each seed. They replace those of the same rescoring, or with `force` those of any."""
    jobs = [Rescoring(run, keys) for run in finished_seeds(run_dir)]
    if jobs[0].ignored:
        log.info(f"These keys have no effect: {', '.join(jobs[0].ignored)}")
    if output.is_file():
        raise UserError(f"{output} is a file; the output of rescore is a folder")
    names = [f"seed_{job.original.config.seed[0]}" for job in jobs]
    for folder in RunFolder.all_in(output):
        _check_replaceable(folder, jobs[0].description, force and folder.path.name in names)
    runs = []
    for job, name in zip(jobs, names, strict=True):
        folder = RunFolder(output / name)
        log.info(f"Rescoring {job.run.path}")
        with TemporaryDirectory() as scratch:  # nothing reaches the output unless every head could be scored
            with logging_to(lines := Path(scratch, "run.log")):
                results = job.results(machine)
            with folder.held():
                _check_replaceable(folder, job.description, force)  # again, now that nobody else writes
                shutil.copyfile(lines, folder.log)
                folder.finish(results)
        runs.append(folder.read())
        log.info(f"\n{closing_table(runs[-1])}\nResults, log and plot: {folder.path}")
    return runs


def rebuild_heads(pipeline: Pipeline, names: list[str], settings: HeadSettings, run: RunFolder) -> None:
    """Give a resumed run the heads that have no state, or whose code has changed, by replaying its record."""
    if not run.recorded():
        raise UserError(f"{run.path} cannot go on: it has no record, and {names[0]} has no state and restore")
    replay = Pipeline(RecordSource(run.record, pipeline.source.device), settings)
    replay.heads = {name: replay.heads[name] for name in names}
    replay.run(replay.source.task_data()[: len(pipeline.source.tasks)])
    for head in replay.heads.values():
        head.source = pipeline.source
    pipeline.heads |= replay.heads
    pipeline.histories |= replay.histories


def _check_replaceable(folder: RunFolder, ours: Description, force: bool) -> None:
    if (stored := folder.description()) is None:
        return
    if not folder.is_rescored():
        raise UserError(f"{folder.path} holds a run that trained; give rescore an --output of its own")
    if not force and (keys := ours.differences(stored, ignored=CODE)):
        fault = f"holds another rescoring, which differs in {first_few(keys)}"
        raise UserError(f"{folder.path.parent} {fault}; add --force to replace it")
