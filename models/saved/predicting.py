"""`predict`: a model's answers for files, as a table, a CSV or JSON. Nothing here imports torch."""

import codecs
import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hcsoinn.models.saved.predictor import Answer, Neighbour, Network
from hcsoinn.utils.calibration import KNOWN_RATE, Calibration
from hcsoinn.utils.data.folders import Search
from hcsoinn.utils.errors import UserError, escaped, first_few
from hcsoinn.utils.report.log import log, progress
from hcsoinn.utils.report.tables import csv_cell
from hcsoinn.utils.storage.files import replacing

COLUMNS = ("path", "rank", "label", "score", "probability", "known")
HEADERS = [",".join(columns) for columns in (COLUMNS, (*COLUMNS, "nearest"), COLUMNS[:4])]  # the last is release 0.1's
NEAREST = 3  # learned images that explain an answer

type Result = dict[str, Any]  # of one image, as `--json` prints it
type Write = Callable[[Result], object]


@dataclass(frozen=True)
class Options:
    top_k: int = 1
    known_rate: float = KNOWN_RATE
    explain: bool = False
    csv: Path | None = None
    json: bool = False

    def __post_init__(self) -> None:
        if self.csv is None:
            return
        if self.csv.suffix.lower() != ".csv":  # `--csv *.jpg` must not replace a photograph
            raise UserError(f"--csv {self.csv}: the file's name must end in .csv")
        if self.csv.exists() and not _holds_answers(self.csv):
            raise UserError(f"--csv {self.csv}: predict did not write that file, so it is kept; choose another name")


def predict_files(network: Network, paths: list[Path], options: Options) -> bool:
    """Print each image's best classes, or write them to a CSV. Whether every image could be read."""
    search, read, unread = Search(), 0, 0
    files: Iterable[str] = (file for path in paths for file in image_files(search, path))
    if options.explain:
        network.nearest(np.empty((0, network.width), np.float32), NEAREST)  # refuses before anything is printed
    calibration = calibration_or_notice(network)
    with _output(network.classes, options) as write:
        for batch in network.answers(progress(files, "predicting") if options.csv else files):
            answers = [(str(file), answer) for file, answer in batch if isinstance(answer, Answer)]
            for _, error in batch:
                if isinstance(error, UserError):
                    print("error:", error, file=sys.stderr)
            for result in _results(network, calibration, answers, options):
                write(result)
            read, unread = read + len(answers), unread + len(batch) - len(answers)
        search.report()
        if not read + unread:
            raise UserError(f"no images in {first_few(paths)}")
        if options.csv and not read:
            raise UserError(f"no image could be read, so {options.csv} was not written")
    if options.csv:
        log.info(f"Saved {options.csv}. Images: {read}.")
    return not unread


def calibration_or_notice(network: Network) -> Calibration | None:
    try:
        return network.calibration()
    except UserError as error:
        with redirect_stdout(sys.stderr):
            log.warning(str(error))
        return None


def best_columns(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[:count].copy()  # a view would keep every label


def _results(
    network: Network, calibration: Calibration | None, answers: list[tuple[str, Answer]], options: Options
) -> Iterator[Result]:
    nearest: list[list[Neighbour]] = []
    if options.explain and answers:
        nearest = network.nearest(np.stack([answer.embedding for _, answer in answers]), NEAREST)
    for row, (file, (scores, _)) in enumerate(answers):
        probabilities = calibration.probabilities(scores) if calibration else None
        top = [
            {
                "label": network.classes[column],
                "score": float(scores[column]),
                "probability": None if probabilities is None else float(probabilities[column]),
            }
            for column in best_columns(scores, options.top_k)
        ]
        known = bool(calibration.is_known(scores, options.known_rate)) if calibration else None
        result = {"path": file, **top[0], "known": known, "top": top}
        if options.explain:
            result["nearest"] = [each._asdict() for each in nearest[row]]
        yield result


def _rows(result: Result) -> Iterator[list[str]]:
    """The cells of COLUMNS, for each of the image's best classes."""
    known = {True: "yes", False: "no", None: ""}[result["known"]]
    for rank, each in enumerate(result["top"], start=1):
        probability = "" if each["probability"] is None else f"{each['probability']:.4f}"
        yield [result["path"], str(rank), each["label"], f"{each['score']:.4f}", probability, known]


def image_files(search: Search, path: Path) -> Iterable[str]:
    """A file that is given by name is tried, whatever it is called."""
    return search.images(str(path)) if path.is_dir() else [str(path)]


def _output(classes: list[str], options: Options) -> AbstractContextManager[Write]:
    if options.csv:
        return _csv(options.csv, options.explain)
    return _json() if options.json else _table(classes)


@contextmanager
def _table(classes: list[str]) -> Iterator[Write]:
    """The path comes last, since the longest is not known until the end."""
    width = max(map(len, ["label", *classes]))

    def show(path: str, rank: str, label: str, score: str, probability: str, known: str) -> None:
        print(escaped(f"{rank:>4}  {score:>8}  {probability:>11}  {known:5}  {label:{width}}  {path}"), flush=True)

    def write(result: Result) -> None:
        for row in _rows(result):
            show(*row)
        for each in result.get("nearest", ()):
            show(each["path"], "near", each["label"], f"{each['similarity']:.4f}", "", "")

    show(*COLUMNS)
    yield write


@contextmanager
def _json() -> Iterator[Write]:
    """One list, which is printed as it grows. Notices go to standard error meanwhile."""
    out, separator = sys.stdout, ""

    def write(result: Result) -> None:
        nonlocal separator
        print(separator, json.dumps(result), sep="\n", end="", file=out, flush=True)
        separator = ","

    print("[", end="")
    try:
        with redirect_stdout(sys.stderr):
            yield write
    finally:
        print("\n]")


@contextmanager
def _csv(table: Path, explain: bool) -> Iterator[Write]:
    with replacing(table) as file:
        # Excel takes a file for UTF-8 only if it begins with the byte order mark.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace"))

        def write(result: Result) -> None:
            nearest = [" | ".join(each["path"] for each in result["nearest"])] if explain else []
            writer.writerows(map(csv_cell, row + nearest) for row in _rows(result))

        writer.writerow((*COLUMNS, "nearest") if explain else COLUMNS)
        yield write


def _holds_answers(table: Path) -> bool:
    """Whether a file is empty, or has a header that `predict` writes."""
    if not table.is_file():
        return False
    with table.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(100).rstrip("\n") in HEADERS or not table.stat().st_size
