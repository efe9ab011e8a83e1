"""`predict` and `evaluate`: a saved model's answers for files."""

import codecs
import csv
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hcsoinn.models.saved.model import Model
from hcsoinn.utils.data.folders import Search
from hcsoinn.utils.data.images import open_image, unreadable_images
from hcsoinn.utils.data.labelled import as_split, read_labelled
from hcsoinn.utils.errors import UserError, escaped, first_few
from hcsoinn.utils.report.confusion import FORMATS, class_table, is_confusion_plot, plot_confusion
from hcsoinn.utils.report.log import log, progress
from hcsoinn.utils.report.metrics import accuracy
from hcsoinn.utils.report.tables import csv_cell, format_number
from hcsoinn.utils.storage.files import replacing

WriteRow = Callable[[str, str, str, str], object]
COLUMNS = ("path", "rank", "label", "score")


def predict_files(model: Model, paths: list[Path], top_k: int, table: Path | None) -> bool:
    """Print each image's best classes, or write them to a CSV. Whether every image could be read."""
    search, read, unread = Search(), 0, 0
    files: Iterable[str] = (file for path in paths for file in _files(search, path))
    with _csv_rows(table) if table else _printed_rows(model.classes) as write:
        for file, scores in model.stream(progress(files, "predicting") if table else files):
            if isinstance(scores, UserError):
                print("error:", scores, file=sys.stderr)
                unread += 1
                continue
            for rank, label in enumerate(_best(scores, top_k), start=1):
                write(str(file), str(rank), model.classes[label], f"{scores[label]:.4f}")
            read += 1
        search.report()
        if not read + unread:
            raise UserError(f"no images in {first_few(paths)}")
        if table and not read:
            raise UserError(f"no image could be read, so {table} was not written")
    if table:
        log.info(f"Saved {table}. Images: {read}.")
    return not unread


def evaluate_files(model: Model, source: Path, picture: Path) -> None:
    if picture.suffix.lower() not in FORMATS or not picture.parent.is_dir():
        raise UserError(f"--plot {picture}: expected a file in an existing folder, ending in {' or '.join(FORMATS)}")
    if picture.exists() and not is_confusion_plot(picture):
        raise UserError(f"--plot {picture}: that is no confusion matrix of ours, so it is kept; choose another name")
    whole, held_out = read_labelled(source, model.classes)
    classes = held_out or whole
    if held_out:
        log.info(f"{source} is split: only its test images are used")
    if strangers := sorted(classes.keys() - set(model.classes)):
        raise UserError(f"{source}: {model.folder} has not learned {first_few(map(repr, strangers))}")
    images = as_split(classes, model.classes, open_image)

    rows, faults = [], []
    for _, scores in model.stream(progress(images.items, "evaluating")):
        if isinstance(scores, UserError):
            faults.append(str(scores))
        else:
            rows.append(_best(scores, 5))
    if faults:
        raise unreadable_images(faults)

    ranked = np.array(rows)
    hits = ranked == images.labels[:, None]
    log.info(class_table(images.labels, ranked[:, 0], model.classes))
    log.info(
        f"Accuracy of {model.head} on {len(images)} images: {format_number(accuracy(hits[:, 0]))} "
        f"(top-{ranked.shape[1]}: {format_number(accuracy(hits.any(axis=1)))})"
    )
    if seen := len(set(images.fingerprints()) & set(model.index.fingerprints)):
        log.warning(f"The model has learned {seen} of these very images, so it will do worse on new ones.")
    plot_confusion(images.labels, ranked[:, 0], model.classes, picture)
    log.info(f"Confusion matrix: {picture}")


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[:count].copy()  # a view would keep every label


def _files(search: Search, path: Path) -> Iterable[str]:
    """A file that is given by name is tried, whatever it is called."""
    return search.images(str(path)) if path.is_dir() else [str(path)]


@contextmanager
def _printed_rows(classes: list[str]) -> Iterator[WriteRow]:
    """The path comes last, since the longest is not known until the end."""
    width = max(map(len, ["label", *classes]))

    def write(path: str, rank: str, label: str, score: str) -> None:
        print(escaped(f"{rank:>4}  {score:>8}  {label:{width}}  {path}"), flush=True)

    write(*COLUMNS)
    yield write


@contextmanager
def _csv_rows(table: Path) -> Iterator[WriteRow]:
    if table.suffix.lower() != ".csv":  # `--csv *.jpg` must not replace a photograph
        raise UserError(f"--csv {table}: the file's name must end in .csv")
    if table.exists() and not _holds_answers(table):
        raise UserError(f"--csv {table}: predict did not write that file, so it is kept; choose another name")
    with replacing(table) as file:
        # Excel takes a file for UTF-8 only if it begins with the byte order mark.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace"))
        writer.writerow(COLUMNS)
        yield lambda *cells: writer.writerow(map(csv_cell, cells))


def _holds_answers(table: Path) -> bool:
    """Whether a file is empty, or has the header that `predict` writes."""
    with table.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(100).rstrip("\n") == ",".join(COLUMNS) or not table.stat().st_size
