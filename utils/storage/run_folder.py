"""Run folders and their results.json. A finished run is never overwritten."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from easydict import EasyDict

from hcsoinn.utils.errors import UserError
from hcsoinn.utils.storage import model_folder
from hcsoinn.utils.storage.files import digest, replacing

FORMAT = 1
FILE = "results.json"
MODEL = "model"


def read_results(path: Path) -> EasyDict:
    try:
        results = json.loads(path.read_bytes())
        version = results["format"]
    except ValueError, KeyError, TypeError:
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


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """The keys whose values differ, as a list to print."""
    return ", ".join(key for key in ours | theirs if ours.get(key) != theirs.get(key))


def experiments_in(output: Path) -> Iterator[dict[str, Any]]:
    """The identity of each run in an output folder, finished or not."""
    for folder in sorted(output.glob("seed_*")):
        if (folder / FILE).exists():
            results = read_results(folder / FILE)
            yield identity(results.config, results.digests)
        elif model_folder.holds_model(folder / MODEL):
            manifest = model_folder.read_manifest(folder / MODEL)
            if manifest.run is None:
                raise UserError(f"{folder / MODEL} is not this run's own model: `learn` has written it")
            yield identity(manifest.config, manifest.run["digests"])


def check_output(output: Path, config: dict[str, Any], digests: dict[str, Any]) -> None:
    """Refuse a folder that holds another experiment, naming what differs."""
    for theirs in experiments_in(output):
        if keys := differences(identity(config, digests), theirs):
            raise UserError(f"{output} holds another experiment, which differs in {keys}")


def check_none_stopped(output: Path, config: dict[str, Any], digests: dict[str, Any]) -> None:
    """A changed config has another default output, where it would start over in silence when asked to resume."""
    for model in sorted(output.parents[2].glob(f"*/*/*/seed_*/{MODEL}")):  # of this method and data set
        if model_folder.holds_model(model) and not model.with_name(FILE).exists():
            keys = differences(identity(config, digests), next(experiments_in(model.parents[1])))
            if keys:
                raise UserError(f"the stopped run in {model.parent} differs in {keys}; to start anew, drop --resume")
