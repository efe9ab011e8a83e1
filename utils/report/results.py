"""Run folders and their results.json. A finished run is never overwritten."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from easydict import EasyDict
from filelock import FileLock, Timeout

from hcsoinn.utils.errors import UserError
from hcsoinn.utils.files import digest, replacing

FORMAT = 1
FILE = "results.json"


def read_results(path: Path) -> EasyDict:
    try:
        results = json.loads(path.read_bytes())
        version = results["format"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path}: not a results file, or a damaged one") from None
    if version != FORMAT:
        raise UserError(f"{path}: written in format {version} by a newer hcsoinn; this one reads format {FORMAT}")
    return EasyDict(results)


def write_results(folder: Path, results: dict[str, Any]) -> None:
    with replacing(folder / FILE) as file:
        file.write(json.dumps({"format": FORMAT, **results}, indent=1, allow_nan=False).encode())


def identity(config: dict[str, Any], digests: dict[str, Any]) -> dict[str, Any]:
    """What makes two runs the same experiment: the config, and the content of the files that it names."""
    incidental = ("seed", "device", "print_forget", "prefix")
    contents = {f"the content of {key}": value for key, value in digests.items()}
    return {key: value for key, value in config.items() if key not in incidental} | contents


def default_output(config: dict[str, Any], digests: dict[str, Any]) -> Path:
    """PILOT's `logs/<model>/<dataset>/<base classes>/<increment>/`, then a folder for this experiment alone."""
    base = 0 if config["init_cls"] == config["increment"] else config["init_cls"]
    leaf = f"{config['prefix'][:60]}_{config['backbone_type']}_{digest(identity(config, digests))}"
    parts = [config["model_name"], Path(config["dataset"]).name, base, config["increment"], leaf]
    return Path("logs", *(re.sub(r"[^\w.-]+", "_", str(part)).strip("._") for part in parts))


def check_output(output: Path, config: dict[str, Any], digests: dict[str, Any]) -> None:
    """Refuse a folder that holds results of another experiment, naming what differs."""
    ours = identity(config, digests)
    for path in sorted(output.glob(f"seed_*/{FILE}")):
        results = read_results(path)
        theirs = identity(results.config, results.digests)
        if differences := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise UserError(f"{output} holds another experiment, which differs in {', '.join(differences)}")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make a run's folder, and keep other processes out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"{folder}: another process is running there") from None
    with lock:
        yield
