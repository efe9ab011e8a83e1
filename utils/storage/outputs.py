"""Where an experiment's seeds go, and whether the runs that are there already are the same experiment."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hcsoinn.utils.config.code import is_python_file
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.storage.files import digest
from hcsoinn.utils.storage.identity import CODE, HEAD_CODE, Description
from hcsoinn.utils.storage.run_folder import RunFolder

REPLACEABLE = (*CODE, "record")  # a run that differs in these alone may be run again with --force


@dataclass(frozen=True)
class Request:
    """An experiment that is asked for."""

    today: Description
    under: Callable[[int], Description]  # the same keys under an earlier version of the defaults

    def differences(self, folder: RunFolder, ignored: Collection[str] = ()) -> list[str]:
        """What makes the run in a folder another experiment, or one whose record is not the one that is asked for."""
        if (stored := folder.description()) is None:
            return []
        if folder.is_rescored():
            raise UserError(f"{folder.path.parent} holds the results of rescore; give a run an --output of its own")
        if not folder.is_finished() and folder.recorded():
            ignored = [*ignored, HEAD_CODE]  # a head that was mended is rebuilt from the record
        keys = self.under(stored.defaults_version).differences(stored, ignored)
        wanted = self.today.config.get("record")
        if wanted in (True, "all") and folder.recorded() not in (wanted, "all"):
            keys.append("record")
        return keys

    def default_output(self, root: Path) -> Path:
        """PILOT's `<root>/<model>/<dataset>/<base classes>/<increment>/`, then a folder for this experiment alone."""
        config, identity = self.today.config, self.today.identity()
        if config.get("record") in (True, "all"):
            identity["record"] = config["record"]
        method = Path(config["model_name"]).stem if is_python_file(config["model_name"]) else config["model_name"]
        base = 0 if config["init_cls"] == config["increment"] else config["init_cls"]
        leaf = f"{config['prefix'][:60]}_{config['backbone_type']}_{digest(identity)}"
        parts = [method, Path(config["dataset"]).name, base, config["increment"], leaf]
        return root.joinpath(*(re.sub(r"[^\w.-]+", "_", str(part)).strip("._") or "_" for part in parts))

    def outputs_of(self, root: Path, ignored: Collection[str] = ()) -> Iterator[Path]:
        """Those under the root that hold this experiment. Their names may be older than today's keys and paths."""
        default = self.default_output(root)
        neighbours = default.parents[3].glob(f"*/{default.parents[1].name}/{default.parent.name}/*")
        for output in dict.fromkeys([default, *sorted(neighbours)]):
            with suppress(UserError):  # a damaged run of another experiment is no reason to stop
                runs = {folder: found for folder in RunFolder.all_in(output) if (found := folder.description())}
                prefixes = {found.config["prefix"] for found in runs.values()}
                if prefixes == {self.today.config["prefix"]} and not any(self.differences(f, ignored) for f in runs):
                    yield output

    def stopped_neighbour(self, root: Path) -> str | None:
        """A notice of a stopped run of the same method and data set, which the user may have meant to resume."""
        for path in sorted(self.default_output(root).parents[2].glob("*/*/*/seed_*")):
            with suppress(UserError):
                if not (folder := RunFolder(path)).is_finished() and (keys := self.differences(folder)):
                    return f"The stopped run in {path} differs in {first_few(keys)}, so this one starts anew."
        return None

    def check(self, output: Path, seeds: Collection[int], force: bool) -> None:
        """Refuse a folder that holds another experiment, naming what differs."""
        if output.is_file():
            raise UserError(f"{output} is a file; the output of a run is a folder")
        wanted = [RunFolder(output / f"seed_{seed}") for seed in seeds]
        adds_seed = not all(folder.description() for folder in wanted)
        for folder in RunFolder.all_in(output):
            keys, is_wanted = self.differences(folder), folder.path in [each.path for each in wanted]
            if force and is_wanted and not folder.is_finished():
                continue
            if others := [key for key in keys if key not in REPLACEABLE]:
                raise UserError(f"{output} holds another experiment, which differs in {first_few(others)}")
            if keys and not force and (is_wanted or (adds_seed and keys != ["record"])):
                remedy = "add --force to run it again"
                if keys == [HEAD_CODE]:
                    remedy = f"use rescore, which does not train, or {remedy}"
                raise UserError(f"the run in {folder.path} differs in {first_few(keys)}; {remedy}")
