"""Which classes are taken for which: a table, and the confusion matrix as a picture."""

import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure

from hcsoinn.utils.report.log import log
from hcsoinn.utils.report.tables import format_number
from hcsoinn.utils.storage.files import replacing

FORMATS = (".png", ".svg")
MAX_CLASSES = 100  # in the picture, whose names must stay legible
MAX_COUNTED = 25  # with more classes, the cells are too small for their numbers


def class_table(truth: np.ndarray, predicted: np.ndarray, names: list[str]) -> str:
    answers: dict[int, Counter[int]] = defaultdict(Counter)
    for label, answer in zip(truth.tolist(), predicted.tolist(), strict=True):
        answers[label][answer] += 1
    rows = [["Class", "Images", "Accuracy", "Most often taken for"]]
    for label, counts in sorted(answers.items(), key=lambda item: names[item[0]]):
        total, right = counts.total(), counts.pop(label, 0)
        mistake = "".join(f"{names[other]} ({count})" for other, count in counts.most_common(1))
        rows.append([names[label], str(total), format_number(100 * right / total), mistake])
    width = max(len(row[0]) for row in rows)  # plain text: Markdown would escape some of the names
    return "\n".join(f"{name:{width}}  {n:>6}  {score:>8}  {mistake}".rstrip() for name, n, score, mistake in rows)


def plot_confusion(truth: np.ndarray, predicted: np.ndarray, names: list[str], path: Path) -> None:
    """Rows are true classes, shaded by their share of images. Of very many classes, the most confused are shown."""
    wrong, present = truth != predicted, np.union1d(truth, predicted)
    mistakes = np.bincount(np.concatenate([truth[wrong], predicted[wrong]]), minlength=len(names))
    shown = sorted(present[np.argsort(-mistakes[present], kind="stable")][:MAX_CLASSES], key=names.__getitem__)
    counts = np.array([np.bincount(predicted[truth == label], minlength=len(names))[shown] for label in shown])
    shares = 100 * counts / np.bincount(truth, minlength=len(names))[shown, None].clip(1)

    labels = [names[label] for label in shown]
    fonts, lacking = _fonts_for("".join(labels))
    if lacking and path.suffix.lower() == ".png":
        log.warning(f"No font here has {lacking[:10]!r}. In a plot ending in .svg, the viewer's fonts draw the names.")
    with rc_context({"font.family": fonts, "font.size": 8, "text.parse_math": False, "svg.fonttype": "none"}):
        side = max(4, 0.14 * len(shown), 0.3 * min(len(shown), MAX_COUNTED))
        picture = Figure(figsize=(1.2 * side, side))
        axes = picture.subplots()
        picture.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="Share of the true class (%)")
        axes.set_xticks(range(len(shown)), labels, rotation=90)
        axes.set_yticks(range(len(shown)), labels)
        title = f"The {len(shown)} most confused of {len(present)} classes" if len(shown) < len(present) else ""
        axes.set(xlabel="Predicted class", ylabel="True class", title=title)
        for row, column in np.argwhere(counts).tolist() if len(shown) <= MAX_COUNTED else ():
            colour = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
        with replacing(path) as file, warnings.catch_warnings(action="ignore", category=UserWarning):  # as told above
            picture.savefig(file, format=path.suffix[1:].lower(), dpi=130, bbox_inches="tight")


def _fonts_for(text: str) -> tuple[list[str], str]:
    """Installed font families that together draw the text, and the characters that none has."""
    families, lacking = [], set(filter(str.isprintable, text))
    installed = sorted({font.name for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name})
    for family in ("DejaVu Sans", *installed):
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        if drawn := {letter for letter in lacking if font.get_char_index(ord(letter))}:
            families.append(family)
        if not (lacking := lacking - drawn):
            break
    return families or ["DejaVu Sans"], "".join(sorted(lacking))
