"""The folder of a saved model: `model.json`, and the safetensors files that it names.

A part's file is named by its checksum and never changes. New parts are written beside the old ones, `model.json` is
replaced in one step, and only then do the old parts go. So the folder holds one whole model at every moment.

Until the first save is complete, `model.json` has the name `.unfinished`. Parts beside that file are rubbish, whereas
parts with neither file are a model that has lost its manifest, and are kept.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from hcsoinn import __version__
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.storage.files import DRAFT, LOCK, claimed, drafting, replacing
from hcsoinn.utils.storage.parts import read_part
from hcsoinn.utils.storage.state import State

FORMAT = 2
MANIFEST = "model.json"
UNFINISHED = ".unfinished"
PART = r"^(learner|heads|ledger|images\d{1,9}|embeddings\d{1,9})-[0-9a-f]{8}\.safetensors$"
HARMLESS = (LOCK, ".DS_Store", ".gitkeep")  # a folder with only these is empty


class Manifest(BaseModel):
    """`model.json`. docs/model-format.md describes each field. The defaults are what format 1 means by its silence."""

    format: int = FORMAT
    hcsoinn: str = __version__
    classes: list[str]
    forgotten: list[NonNegativeInt] = []
    task_sizes: Annotated[list[PositiveInt], Field(min_length=1)]
    planned_tasks: PositiveInt
    config: dict[str, Any]
    backbone: str
    preprocessing: Preprocessing | None
    parts: dict[str, Annotated[str, Field(pattern=PART)]]
    calibration: dict[str, Calibration] = {}
    run: dict[str, Any] | None = None

    def is_same_model(self, other: Manifest | None) -> bool:
        """A calibration that has been added since makes no other model."""
        names = Manifest.model_fields.keys() - {"format", "hcsoinn", "calibration", "run"}
        return other is not None and all(getattr(self, name) == getattr(other, name) for name in names)

    def changed(self, **fields: Any) -> Manifest:
        """As this release writes it."""
        return self.model_copy(update={"format": FORMAT, "hcsoinn": __version__, **fields})

    @property
    def holds_images(self) -> bool:
        return any(name.startswith("images") for name in self.parts)


class Saved(NamedTuple):
    folder: Path
    manifest: Manifest
    parts: dict[str, State]  # mapped into memory, and so readable even after a newer model has replaced them


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path}: the model is damaged ({cause})")


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def check_vacant(folder: Path) -> None:
    """Refuse to start a model among other files. Those of a first save that was killed do not count."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; a model is a folder")
    names = sorted(path.name for path in folder.glob("*") if path.name not in HARMLESS)
    if UNFINISHED not in names and any(re.match(PART, name) for name in names):
        raise UserError(f"{folder} holds a model's parts but not its {MANIFEST}; put that back, or use another folder")
    if others := [name for name in names if not _is_ours(name)]:
        raise UserError(f"{folder} holds {others[0]} and no model; choose a new or empty folder")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} is not a saved model: it has no {MANIFEST}")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format"]) <= FORMAT:
            return Manifest.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise damaged(path, f"{fault['loc'][0]}: {fault['msg']}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path}: not a model of hcsoinn, or a damaged one ({first_line(error)})") from None
    raise UserError(f"{path}: written in format {version} by a newer hcsoinn; this one reads up to format {FORMAT}")


def check_unchanged(folder: Path, manifest: Manifest | None) -> None:
    """Refuse to write over a model that is not the one that was read. None stands for a folder that had no model."""
    if not holds_model(folder):
        if manifest is not None:
            raise UserError(f"{folder}: the model that was loaded from there is gone")
    elif not read_manifest(folder).is_same_model(manifest):
        raise UserError(
            f"{folder}: another process has just changed the model; run this again, in Python after reload()"
        )


def read(folder: Path) -> Saved:
    """A whole model, without a lock: if a writer has just removed a part, its newer model is read instead."""
    while True:
        manifest = read_manifest(folder)
        try:
            return Saved(folder, manifest, {name: read_part(folder / file) for name, file in manifest.parts.items()})
        except (OSError, UserError) as error:
            if read_manifest(folder) == manifest:
                raise damaged(folder, first_line(error)) from None


@contextmanager
def saving(folder: Path, previous: Manifest | None) -> Iterator[None]:
    """Write parts and then the manifest in here, holding the folder's lock. What is left over is removed at the end."""
    check_unchanged(folder, previous)
    if previous is None:
        check_vacant(folder)
        (folder / UNFINISHED).touch()
    try:
        yield
    finally:
        _tidy(folder)


def copy(source: Path, manifest: Manifest, target: Path) -> None:
    """Copy a model to a new or empty folder, if the source still holds it. The source is only read."""
    check_unchanged(source, manifest)
    if holds_model(target):
        raise UserError(f"{target} holds a model already; choose a new or empty folder")
    check_vacant(target)
    with claimed(target), saving(target, None):
        try:
            for name in manifest.parts.values():
                with (source / name).open("rb") as part, replacing(target / name) as file:
                    shutil.copyfileobj(part, file)
        except FileNotFoundError:
            check_unchanged(source, manifest)  # another process may have replaced that part
            raise
        write_manifest(target, manifest)


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Give it back as a reader will see it."""
    path, text = folder / MANIFEST, json.dumps(manifest.model_dump(), indent=1)
    with replacing(path) if path.exists() else drafting(folder / UNFINISHED, path) as file:
        file.write(text.encode())
    return Manifest.model_validate(json.loads(text))


def _tidy(folder: Path) -> None:
    """Remove our files that the model does not name. Only for the holder of the folder's lock."""
    if not holds_model(folder) and not (folder / UNFINISHED).exists():
        return
    needed = {MANIFEST, *(read_manifest(folder).parts.values() if holds_model(folder) else ())}
    for path in sorted(folder.iterdir(), key=lambda path: path.name == UNFINISHED):  # the mark goes last
        if path.name not in needed and _is_ours(path.name):
            with suppress(PermissionError):  # Windows keeps a file that a reader has open; the next save removes it
                path.unlink()


def remove(folder: Path) -> None:
    """Delete the model in a folder, if there is one. Any other files stay."""
    if folder.exists():
        with claimed(folder):
            (folder / UNFINISHED).touch()
            (folder / MANIFEST).unlink(missing_ok=True)
            _tidy(folder)


def _is_ours(name: str) -> bool:
    if draft := DRAFT.fullmatch(name):
        name = draft["name"]
    return name in (MANIFEST, UNFINISHED) or bool(re.match(PART, name))
