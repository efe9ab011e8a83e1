"""Label files: a table with a path, a label and perhaps a split for each image, or a plain list of paths."""

import csv
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hcsoinn.utils.data.class_names import checked_name
from hcsoinn.utils.data.folders import IMAGE_SUFFIXES, Classes
from hcsoinn.utils.data.label_search import ImageIndex, split_of
from hcsoinn.utils.data.splits import TEST_NAMES, TRAIN_NAMES, is_plain_split, is_store, split_name
from hcsoinn.utils.errors import UserError, first_few, first_line

DELIMITERS = ",;\t"  # spreadsheets choose by the country
HEADER_LINES = 100  # a title or notes may stand above the header
MAX_LINE = 1 << 20  # characters
# The names of columns, in lower case and without spaces and signs. Of several paths, the first here is used.
PATH_COLUMNS = ("path", "filepath", "imagepath", "filename", "imagename", "file", "image", "img", "imageid", "id")
LABEL_COLUMNS = ("label", "class", "classname", "category", "species", "breed")
LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|[^,\s]+)(?:[,\s]+(.*))?", re.IGNORECASE)

type Cells = tuple[int, list[str]]  # the number of a line, and a cell for each column


@dataclass
class Row:
    line: int
    path: str
    label: str
    split: str | None = None


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".txt")


def read_label_file(path: Path, index: ImageIndex | None = None) -> tuple[Classes, Classes | None]:
    """The training classes, and the test classes if a column or their folder marks any."""
    index = index or ImageIndex(path.parent)
    rows, is_list = _rows(path)
    for row in rows:
        row.path = _image(row, path, index)
    if is_list:
        _label_by_folders(rows, path)
    if all(row.split is None for row in rows):
        _split_by_folders(rows, index.root)

    splits: dict[str, Classes] = defaultdict(dict)
    seen: dict[str, tuple[str, str]] = {}
    for row in rows:
        where = f"{path}, line {row.line}"
        if not row.label:
            raise UserError(f"{where}: the label is empty")
        label, split = checked_name(row.label, where), "train" if row.split is None else row.split.lower()
        if split not in TRAIN_NAMES + TEST_NAMES:
            raise UserError(f"{where}: the split is {split[:60]!r}; expected train, test or val")
        if row.path not in seen:
            seen[row.path] = label, split
            splits["train" if split in TRAIN_NAMES else split].setdefault(label, []).append(row.path)
        elif seen[row.path] != (label, split):
            raise UserError(f"{where}: {row.path} is also listed as {' in '.join(seen[row.path])}")
    if not splits["train"]:
        raise UserError(f"{path}: lists no {'training images' if seen else 'images'}")
    return dict(sorted(splits["train"].items())), next((splits[name] for name in TEST_NAMES if name in splits), None)


def _image(row: Row, path: Path, index: ImageIndex) -> str:
    where = f"{path}, line {row.line}"
    if not row.path:
        raise UserError(f"{where}: the path is empty")
    if not (found := index.find(row.path, path)):
        raise UserError(f"{where}: there is no file {first_few([row.path])}; paths are relative to the list")
    if len(found) > 1:
        raise UserError(f"{where}: {row.path} may be {first_few(found)}; write its whole path")
    return found[0]


def _label_by_folders(rows: list[Row], path: Path) -> None:
    """Where a list gives no labels, or numbers that stand for the images' folders, the folders name the classes."""
    folders = [os.path.basename(os.path.dirname(row.path)) for row in rows]
    labels, pairs = {row.label for row in rows}, {(row.label, name) for row, name in zip(rows, folders, strict=True)}
    if labels == {""}:
        if len(pairs) == 1 or all(is_store(name) or is_plain_split(name) for name in folders):
            raise UserError(f"{path}: lists images without their classes; expected a CSV of path,label,split")
    elif not (all(map(str.isdigit, labels)) and 1 < len(labels) == len(pairs) == len(set(folders))):
        return
    for row, folder in zip(rows, folders, strict=True):
        row.label = folder


def _split_by_folders(rows: list[Row], root: Path) -> None:
    """An image under `test/` is a test image, unless that folder is a class: then no other has its labels."""
    splits = [split_of(row.path, root) for row in rows]
    prefixes = {(), *(split.rest for split in splits if split and split.is_train)}  # cars_test needs a cars_train
    tests = {
        row.line: (TRAIN_NAMES + TEST_NAMES)[split.rank]
        for row, split in zip(rows, splits, strict=True)
        if split and not split.is_train and split.rest in prefixes
    }
    if {row.label for row in rows if row.line in tests} & {row.label for row in rows if row.line not in tests}:
        for row in rows:
            row.split = tests.get(row.line)


def _rows(path: Path) -> tuple[list[Row], bool]:
    """The rows that are not empty, and whether they are those of a plain list."""
    suffix = path.suffix.lower()
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = _lines(file, path)
            if suffix == ".jsonl":
                return _interpret(path, *_json_table(path, lines)), False
            if header := _header(lines):
                return _interpret(path, header[2], [*_table(path, lines, *header)]), False
            if suffix != ".txt":
                raise UserError(f"{path}: no header that names the images' column; expected path,label")
            file.seek(0)
            return [*_listed(_lines(file, path))], True
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise UserError(f"{path}: not a readable CSV ({first_line(error)})") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise UserError(f"{path}: a line has over {MAX_LINE:,} characters; expected a CSV of path,label")
        yield line


def _listed(lines: Iterator[str]) -> Iterator[Row]:
    """A path, and perhaps its label. Of several numbers after it, the first is the label."""
    for number, line in enumerate(lines, start=1):
        if match := LISTED.fullmatch(line.strip(", \t\r\n")):
            label = re.split(r"[,\t]", match[2] or "")[0].strip()
            yield Row(number, match[1], label.split()[0] if label.replace(" ", "").isdigit() else label)


def _header(lines: Iterator[str]) -> tuple[int, str, list[str]] | None:
    """Read up to the line that names the columns, and give its number, its delimiter and the names."""
    for number, line in zip(range(1, HEADER_LINES + 1), lines, strict=False):
        for delimiter in DELIMITERS:
            columns = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if sum(map(bool, columns)) > 1 and any(_key(column) in PATH_COLUMNS for column in columns):
                return number, delimiter, columns
    return None


def _table(path: Path, lines: Iterator[str], above: int, delimiter: str, columns: list[str]) -> Iterator[Cells]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in ([cell.strip() for cell in row] for row in reader):
        line = above + reader.line_num
        if any(cells[len(columns) :]):
            raise UserError(f"{path}, line {line}: more cells than columns; quote text with {delimiter!r}")
        if any(cells) and cells != columns:  # two tables that were joined repeat the header
            yield line, (cells + [""] * len(columns))[: len(columns)]


def _json_table(path: Path, lines: Iterator[str]) -> tuple[list[str], list[Cells]]:
    """One object a line, as in Hugging Face's metadata.jsonl."""
    objects = {}
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                objects[number] = {key: value for key, value in json.loads(line).items() if type(value) in (str, int)}
        except ValueError, AttributeError, RecursionError:
            raise UserError(f"{path}, line {number}: not a JSON object") from None
    columns = list(next(iter(objects.values()), ()))
    return columns, [(number, [str(each.get(key, "")) for key in columns]) for number, each in objects.items()]


def _interpret(path: Path, columns: list[str], table: list[Cells]) -> list[Row]:
    keys = [_key(column) for column in columns]
    values = [{cells[position].lower() for _, cells in table} for position in range(len(columns))]
    image = next((keys.index(key) for key in PATH_COLUMNS if key in keys), None)
    labels = [position for position, key in enumerate(keys) if key in LABEL_COLUMNS]
    labels = [position for position in labels if keys[position] == "label"] or labels
    others = [position for position, name in enumerate(columns) if name and position not in (image, *labels)]
    if image is not None and not labels and len(others) > 1 and all(values[each] <= {"0", "1"} for each in others):
        return [Row(line, cells[image], _marked(path, line, columns, cells, others)) for line, cells in table]
    if image is None or len(labels) != 1 or keys.count(keys[image]) > 1:
        raise UserError(f"{path}: its columns are {first_few(columns, 6)}; expected path,label, once each")

    for position in others:
        if split_name(columns[position]) and values[position] in ({"0", "1"}, {"false", "true"}):
            remedy = "rename it, or make it a column split of train and test"
            raise UserError(f"{path}: the column {columns[position]} may set test images apart; {remedy}")
    splits = [position for position in others if keys[position] == "split"]
    splits += [position for position in others if table and values[position] <= {*TRAIN_NAMES, *TEST_NAMES}]
    return [Row(line, cells[image], cells[labels[0]], cells[splits[0]] if splits else None) for line, cells in table]


def _marked(path: Path, line: int, columns: list[str], cells: list[str], classes: list[int]) -> str:
    """The label in a table with a column of 0 and 1 for each class, as Roboflow writes it."""
    if len(marked := [columns[position] for position in classes if cells[position] == "1"]) != 1:
        raise UserError(f"{path}, line {line}: the image has {len(marked)} classes, and must have one")
    return marked[0]


def _key(column: str) -> str:
    """`File Names` is `filename`. A name with a number, such as `label2`, stays another column."""
    key = re.sub(r"[\W_]", "", column.lower())
    return key.removesuffix("s") if key.removesuffix("s") in PATH_COLUMNS + LABEL_COLUMNS else key
