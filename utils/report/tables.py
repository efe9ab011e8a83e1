"""Tables of results."""

import re
from collections.abc import Sequence
from statistics import mean
from typing import Any


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def csv_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. Numbers stay numbers; quoting is left to `csv.writer`."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", text) else text


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A header and its rows, padded so that the table also reads well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (rows[0], rule, *rows[1:]))
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def closing_table(results: dict[str, Any]) -> str:
    """All heads of one run, and what the reader must know about its figures."""
    rows = [["Head", "Average", "Last", "Forgetting", "Nodes a class", "Stored images"]]
    for name, head in results["heads"].items():
        figures = [head["average"], head["last"], head["forgetting"], mean(head["nodes"]) if "nodes" in head else None]
        rows.append([name, *map(figure, figures), str(head["stored_images"])])
    return "\n".join([markdown(rows), *results["notes"]])
