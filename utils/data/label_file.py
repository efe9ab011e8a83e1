"""Label files: a CSV with the columns `path` and `label`, and perhaps `split`."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hcsoinn.utils.data.folders import TEST_NAMES, TRAIN_NAMES, Classes, class_name
from hcsoinn.utils.errors import UserError

DELIMITERS = ",;\t"  # spreadsheets choose by the country


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def read_label_file(path: Path) -> tuple[Classes, Classes | None]:
    """The training classes, and the test classes if a `split` column marks any. Paths are relative to the file."""
    splits: dict[str, Classes] = defaultdict(dict)
    seen: dict[str, tuple[str, str]] = {}
    for line, row in _rows(path):
        if blank := [column for column in ("path", "label") if not row[column]]:
            raise UserError(f"{path}, line {line}: the {blank[0]} is empty")
        if control := re.search(r"[\x00-\x1f]", row["label"]):  # as where a quote is left open
            raise UserError(f"{path}, line {line}: the label holds the control character {control[0]!r}")
        image = str(path.parent / row["path"].replace("\\", "/"))
        label, split = class_name(row["label"].replace("\N{NO-BREAK SPACE}", " ")), row.get("split", "train").lower()
        if not os.path.isfile(image):
            raise UserError(f"{path}, line {line}: there is no file {image}; paths are relative to the CSV")
        if split not in TRAIN_NAMES + TEST_NAMES:
            raise UserError(f"{path}, line {line}: the split is {split!r}; expected train, test or val")
        if image not in seen:
            seen[image] = label, split
            splits["train" if split in TRAIN_NAMES else split].setdefault(label, []).append(image)
        elif seen[image] != (label, split):
            raise UserError(f"{path}, line {line}: {row['path']} is also listed as {' in '.join(seen[image])}")
    if not splits["train"]:
        raise UserError(f"{path}: lists no {'training ' * bool(seen)}images")
    return dict(sorted(splits["train"].items())), next((splits[name] for name in TEST_NAMES if name in splits), None)


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, by column name, with its line's number."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            above, delimiter, columns = _header(path, file)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for cells in ([cell.strip() for cell in row] for row in reader):
                line = above + reader.line_num
                if any(cells[len(columns) :]):
                    raise UserError(f"{path}, line {line}: more cells than columns; quote text with {delimiter!r}")
                if any(cells):
                    yield line, dict(zip(columns, cells + [""] * len(columns), strict=False))
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise UserError(f"{path}: not a readable CSV ({error})") from None


def _header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Read up to the line that names the columns, and give its number, its delimiter and the names."""
    for number, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            columns = [cell.strip().lower() for cell in cells]
            if columns.count("path") == columns.count("label") == 1:
                return number, delimiter, columns
    raise UserError(f"{path}: no header that names the columns path and label, once each; expected path,label")
