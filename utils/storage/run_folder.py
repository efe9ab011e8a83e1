"""The folder of one seed of a run. Every process of `torchrun` calls its methods, and rank 0 alone touches the disk."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from easydict import EasyDict

from hcsoinn.utils.distributed import on_rank0
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.log import log, logging_to
from hcsoinn.utils.storage import model_folder
from hcsoinn.utils.storage.files import LOCK, claimed, replacing
from hcsoinn.utils.storage.identity import Description

FORMAT = 1
FILE = "results.json"
REPLACED = "replaced"  # holds a finished run while --force makes it again
RECORD_MANIFEST = "record.json"
PARTS = ("config", "digests", "data", "scaled_down", "notes", "heads")  # every results file has them


def read_json(path: Path, kind: str, parts: tuple[str, ...]) -> EasyDict:
    """One of a run's files, which has a format's number and these parts."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format"]
    except ValueError, KeyError, TypeError, RecursionError:
        raise UserError(f"{path}: not a {kind}, or a damaged one") from None
    if version != FORMAT:
        raise UserError(f"{path}: written in format {version} by a newer hcsoinn; this one reads format {FORMAT}")
    if missing := [part for part in parts if part not in fields]:
        raise UserError(f"{path}: a damaged {kind}, without {', '.join(missing)}")
    return EasyDict(fields)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": FORMAT, **fields}, indent=1, allow_nan=False).encode())


def read_results(path: Path) -> EasyDict:
    return read_json(path, "results file", PARTS)


class RunFolder:
    """`<output>/seed_<n>/`. The methods that only look, which come before `held`, are for rank 0."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results, self.curves, self.log = path / FILE, path / "curves.png", path / "run.log"
        self.model, self.record, self.checkpoints = path / "model", path / "record", path / "checkpoints"
        self.adopted_code = path / "code.json"  # of a run that kept no digest of its method's code
        self.replaced = path / REPLACED

    @classmethod
    def all_in(cls, output: Path) -> list[RunFolder]:
        return [cls(path) for path in sorted(output.glob("seed_*")) if path.is_dir()]

    def is_finished(self) -> bool:
        return self.results.exists()

    def description(self) -> Description | None:
        """Of the run that is here, finished or stopped. One that stopped before it saved anything does not count."""
        if self.is_finished():
            fields = read_results(self.results)
            config, digests = fields.config, fields.digests
        elif model_folder.holds_model(self.model):
            manifest = self._own_model()
            config, digests = manifest.config, (manifest.run or {})["digests"]
        elif any(self.checkpoints.glob("*.safetensors")):
            fields = read_json(self.checkpoints / "run.json", "description of a run", ("config", "digests"))
            config, digests = fields.config, fields.digests
        else:
            return None
        if self.adopted_code.exists():
            digests = read_json(self.adopted_code, "file of digests", ("digests",)).digests | digests
        return Description(config, digests)

    def is_rescored(self) -> bool:
        return self.is_finished() and "rescored" in read_results(self.results)

    def recorded(self) -> bool | str:
        """What its record holds, as a value of the key `record`."""
        if not (manifest := self.record / RECORD_MANIFEST).exists():
            return False
        return "all" if read_json(manifest, "record", ("every_image",)).every_image else True

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other processes out."""
        with ExitStack() as stack:
            on_rank0(lambda: stack.enter_context(claimed(self.path)))
            yield

    @contextmanager
    def logging(self) -> Iterator[None]:
        with ExitStack() as stack:
            on_rank0(lambda: stack.enter_context(logging_to(self.log)))
            yield

    def start(self, description: Description) -> None:
        """Say which experiment the checkpoints will belong to."""

        def write() -> None:
            self.checkpoints.mkdir(exist_ok=True)
            write_json(self.checkpoints / "run.json", description._asdict())

        on_rank0(write)

    def drop_checkpoints(self) -> None:
        on_rank0(lambda: _remove(self.checkpoints, "*.safetensors*"))

    def drop_record(self) -> None:
        on_rank0(lambda: _remove(self.record, RECORD_MANIFEST, "*.safetensors*"))

    def finish(self, results: dict[str, Any]) -> None:
        """The results come last, as they mark the run as finished."""

        def write() -> None:
            from hcsoinn.utils.report.plots import plot_curves

            plot_curves(results, self.curves)
            write_json(self.results, results)
            _remove(self.checkpoints, "*.safetensors*", "run.json")
            (old := RunFolder(self.replaced))._delete()
            _remove(old.model, LOCK)
            for folder in (self.checkpoints, old.model, old.record, old.path):
                with suppress(OSError):  # it is not there, or holds someone's files
                    folder.rmdir()

        on_rank0(write)

    def read(self) -> EasyDict:
        return on_rank0(lambda: read_results(self.results))

    def adopt_code(self, code_digest: str) -> None:
        """Take a user's method as it is now for that of the run here, so that a later edit shows."""
        on_rank0(lambda: write_json(self.adopted_code, {"digests": {"model_name": code_digest}}))

    def make_way(self) -> None:
        """Clear the folder for a new run. A finished one is moved aside until the new one has finished."""

        def clear() -> None:
            if model_folder.holds_model(self.model):
                self._own_model()
            if not self.is_finished():
                self._delete()
                return
            RunFolder(self.replaced)._delete()
            self.replaced.mkdir(exist_ok=True)
            for path in (self.model, self.record, self.curves, self.log, self.adopted_code, self.results):
                if path.exists():
                    path.rename(self.replaced / path.name)
            log.info(f"The finished run is kept in {self.replaced} until the new one has finished.")

        on_rank0(clear)

    def _delete(self) -> None:
        """Remove the run's files. Any others stay."""
        _remove(self.record, RECORD_MANIFEST, "*.safetensors*")
        _remove(self.checkpoints, "run.json", "*.safetensors*")
        model_folder.remove(self.model)
        _remove(self.path, self.curves.name, self.log.name, self.adopted_code.name, FILE)

    def _own_model(self) -> model_folder.Manifest:
        manifest = model_folder.read_manifest(self.model)
        if manifest.run is None:
            raise UserError(f"{self.model} has been changed since its run, so it is kept; move it away first")
        return manifest


def _remove(folder: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()
