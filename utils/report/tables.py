"""Tables of results, as Markdown, CSV and LaTeX. In each of them a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Self

from hcsoinn.utils.storage.files import replacing

MARKDOWN_MARKS = re.compile(r"[\\|*`<\[&~$]|(?<![^\W_])_|_(?![^\W_])")  # within a word an underscore marks nothing
LATEX_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "α": r"$\alpha$", "λ": r"$\lambda$", "Δ": r"$\Delta$"}
)


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


@dataclass(frozen=True)
class Number:
    """A figure, with its sample standard deviation if it is the mean of several."""

    value: float | None
    deviation: float | None = None
    style: str = ".2f"

    @classmethod
    def mean_of(cls, values: Iterable[float | None], style: str = ".2f") -> Self:
        known = [value for value in values if value is not None]
        return cls(mean(known) if known else None, stdev(known) if len(known) > 1 else None, style)

    def __str__(self) -> str:
        return " ± ".join(format(part, self.style) for part in (self.value, self.deviation) if part is not None)


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Number]]
    notes: Sequence[str] = ()  # what the reader must know about the figures

    @property
    def labels(self) -> int:
        """How many columns hold text. They come first."""
        return sum(isinstance(cell, str) for cell in self.rows[0])

    def texts(self) -> list[list[str]]:
        return [[*map(str, row)] for row in (self.header, *self.rows)]

    def markdown(self) -> str:
        notes = "".join(f"\n- {_as_markdown(note)}" for note in self.notes)
        return f"{markdown(self.texts(), self.labels)}\n{notes}".rstrip()

    def csv(self) -> str:
        """A standard deviation has a column of its own, so that every figure is a number. Notes fill the last one."""
        columns = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            columns.append([str(name), *(str(cell).partition(" ± ")[0] if _spread(cell) else cell for cell in cells)])
            if any(map(_spread, cells)):
                columns.append([f"{name} SD", *(str(cell).partition(" ± ")[2] for cell in cells)])
        if self.notes:
            columns.append(["Notes", "\n".join(self.notes), *[""] * (len(self.rows) - 1)])
        text = io.StringIO()
        csv.writer(text).writerows([csv_cell(str(cell)) for cell in row] for row in zip(*columns, strict=True))
        return text.getvalue()

    def latex(self) -> str:
        """It needs the package booktabs."""
        header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in self.texts())
        alignment = "l" * self.labels + "r" * (len(self.header) - self.labels)
        body = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([*body, r"\end{tabular}", *(rf"\par {_as_latex(note)}" for note in self.notes)])

    def save(self, folder: Path, name: str) -> None:
        for suffix, text in (("md", self.markdown() + "\n"), ("csv", self.csv()), ("tex", self.latex() + "\n")):
            with replacing(folder / f"{name}.{suffix}") as file:
                # Without a byte-order mark, Excel reads a CSV in the system's old code page.
                encoding = "utf-8-sig" if suffix == "csv" and not text.isascii() else "utf-8"
                file.write(text.encode(encoding, errors="replace"))


def _spread(cell: str | Number) -> bool:
    return isinstance(cell, Number) and cell.deviation is not None


def _as_markdown(text: str) -> str:
    return MARKDOWN_MARKS.sub(r"\\\g<0>", " ".join(text.splitlines()))


def _as_latex(text: str) -> str:
    return " ".join(text.splitlines()).translate(LATEX_SIGNS)


def csv_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. Numbers stay numbers; quoting is left to `csv.writer`."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", text) else text


def markdown(rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """A header and its rows, padded so that the table also reads well in a terminal. `labels` columns are text."""
    columns = []
    for position, column in enumerate(zip(*rows, strict=True)):
        header, *cells = map(_as_markdown, column)
        width = max(3, len(header), *map(len, cells))
        pad, rule = (str.ljust, "-") if position < labels else (str.rjust, ":")
        columns.append([pad(cell, width) for cell in (header, rule.rjust(width, "-"), *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def closing_table(results: dict[str, Any]) -> str:
    """All heads of one run, and what the reader must know about its figures."""
    rows = [["Head", "Average", "Last", "Forgetting", "Nodes a class", "Stored images"]]
    for name, head in results["heads"].items():
        figures = [head["average"], head["last"], head["forgetting"], mean(head["nodes"]) if "nodes" in head else None]
        rows.append([name, *map(format_number, figures), str(head["stored_images"])])
    return "\n".join([markdown(rows), *results["notes"]])
