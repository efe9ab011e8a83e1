"""Which classes are taken for which: a table, and the confusion matrix as a picture."""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from PIL import Image

from hcsoinn.utils.report.pictures import has_mark, save_picture
from hcsoinn.utils.report.tables import format_number

KIND = "confusion matrix"
SCALE = "Share of the true class (%)"
DPI = 130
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
    with rc_context({"font.size": 8, "text.parse_math": False}):
        side = max(4, 0.14 * len(shown), 0.3 * min(len(shown), MAX_COUNTED))
        picture = Figure(figsize=(1.2 * side, side))
        axes = picture.subplots()
        picture.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label=SCALE)
        axes.set_xticks(range(len(shown)), labels, rotation=90)
        axes.set_yticks(range(len(shown)), labels)
        title = f"The {len(shown)} most confused of {len(present)} classes" if len(shown) < len(present) else ""
        axes.set(xlabel="Predicted class", ylabel="True class", title=title)
        for row, column in np.argwhere(counts).tolist() if len(shown) <= MAX_COUNTED else ():
            colour = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
        save_picture(picture, path, KIND, dpi=DPI, bbox_inches="tight")


def is_confusion_plot(path: Path) -> bool:
    """Whether `plot_confusion` wrote this file, so that it may be replaced."""
    return path.is_file() and (has_mark(path, KIND) or _is_unmarked_plot(path))


def _is_unmarked_plot(path: Path) -> bool:
    """Release 0.1 wrote no mark. Its SVG has our labels; its PNG is Matplotlib's, with our resolution and colours."""
    with suppress(Exception):  # whatever cannot be read is not ours
        if path.suffix.lower() == ".svg":
            with path.open("rb") as file:
                text = file.read(1 << 22)
            return all(word.encode() in text for word in ("Matplotlib", ">Predicted class<", f">{SCALE}<"))
        with Image.open(path, formats=["PNG"]) as image:
            if image.info["Software"].startswith("Matplotlib") and round(image.info["dpi"][0]) == DPI:
                colours = {colour for _, colour in image.convert("RGB").getcolors(1 << 13) or ()}
                blues = (255 * colormaps["Blues"](np.arange(256))[:, :3]).round().tolist()
                return sum(tuple(blue) in colours for blue in blues) > 200  # the colour bar has nearly all 256
    return False
