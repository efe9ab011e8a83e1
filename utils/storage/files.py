"""Files that are whole or absent, folders with one writer, and digests that tell whether two things are the same."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from hcsoinn.utils.errors import UserError

LOCK = ".lock"
DRAFT = re.compile(r"\.(?P<name>.+)\.\d+\.tmp")  # what `replacing` leaves behind if its process is killed


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` only once it is complete and on the disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with drafting(draft, path) as file:
            yield file
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def drafting(draft: Path, path: Path) -> Iterator[BinaryIO]:
    """Write `draft`, and rename it to `path` once it is on the disk. After a failure the draft is still there."""
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make a folder, and keep other processes from writing to it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"{folder}: another process is running there") from None
    with lock:
        yield


def digest(value: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
