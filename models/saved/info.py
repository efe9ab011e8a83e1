"""`info`: what a model holds, how well it does on images that it has not seen, and which labels look wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from hcsoinn.models.saved import validation
from hcsoinn.models.saved.state import ModelState
from hcsoinn.utils.errors import escaped
from hcsoinn.utils.report.metrics import accuracy

SHOWN = 20  # pairs and suspects, in the text
SHOWN_SETTINGS = ("model_name", "backbone_type", "backbone_weights", "image_size", "precision")


def describe(state: ModelState, head: str) -> dict[str, Any]:
    """As JSON values. docs/correcting.md explains each."""
    index, manifest = state.index, state.manifest
    assert manifest
    counts = np.bincount(index.labels[index.ids])[state.labels]
    files = (state.folder / name for name in manifest.parts.values())
    calibration = validation.calibration(state, head)
    return {
        "format": manifest.format,
        "head": head,
        "heads": list(state.pipeline.heads),
        "classes": dict(zip(state.classes, counts.tolist(), strict=True)),
        "images": len(index.ids),
        "settings": manifest.config,
        "stored": {
            "embeddings": len(state.embeddings),
            "paths": sum(map(bool, index.paths)),
            "images": len(index.pixels),
            "bytes": sum(file.stat().st_size for file in files if file.exists()),
        },
        "calibration": calibration and {"temperature": calibration.temperature, "threshold": calibration.threshold()},
        **_audit(state, head),
    }


def _audit(state: ModelState, head: str) -> dict[str, Any]:
    if (held := validation.cross_validate(state, head)) is None:
        return {"cross_validation": None, "confused": [], "suspects": []}
    names, wrong = state.classes, held.best != held.columns
    pairs = Counter(map(tuple, np.sort(np.stack([held.columns, held.best], axis=1)[wrong], axis=1).tolist()))
    return {
        "cross_validation": {"images": len(held.ids), "accuracy": accuracy(~wrong)},
        "confused": [{"classes": [names[a], names[b]], "images": count} for (a, b), count in pairs.most_common()],
        "suspects": [
            {
                "path": state.index.name(held.ids[row]),
                "label": names[held.columns[row]],
                "suggested": names[held.best[row]],
                "lead": round(float(held.leads[row]), 4),
            }
            for row in _suspects(held)
        ],
    }


def _suspects(held: validation.HeldOut) -> list[int]:
    """The rows that another class wins at least half as clearly as it wins its own images, the clearest first."""
    right, margins = held.best == held.columns, defaultdict(list)
    for column, lead in zip(held.columns[right].tolist(), held.leads[right].tolist(), strict=True):
        margins[column].append(-lead)
    usual = {column: np.median(own) for column, own in margins.items()}
    rows = [row for row in np.flatnonzero(~right).tolist() if held.leads[row] > usual.get(held.best[row], 0) / 2]
    return sorted(rows, key=lambda row: -held.leads[row])


def as_text(info: dict[str, Any]) -> str:
    return "\n".join(map(escaped, _lines(info)))


def _lines(info: dict[str, Any]) -> Iterator[str]:
    stored, settings, checked = info["stored"], info["settings"], info["cross_validation"]
    yield f"Classes: {len(info['classes'])}. Images: {info['images']}."
    yield from (f"{count:>8}  {name}" for name, count in sorted(info["classes"].items()))
    yield ""
    yield f"Settings: {', '.join(f'{key}={settings[key]}' for key in SHOWN_SETTINGS if settings.get(key))}"
    yield f"Heads: {', '.join(info['heads'])}. It predicts with {info['head']}."
    yield (
        f"Stored, in {stored['bytes'] / 1e6:.1f} MB: the embeddings of {stored['embeddings']} images, "
        f"the paths of {stored['paths']}, and the pixels of {stored['images']}."
    )
    if stored["embeddings"] < info["images"]:
        yield "To supply the other embeddings, give `learn` those photos again."
    yield ""
    if checked is None:
        yield "There is no cross-validated accuracy, as that needs the embeddings of several images of a class."
        return
    yield f"Cross-validated accuracy on {checked['images']} images: {checked['accuracy']:.2f}"
    yield from _section("Confused pairs, with their images", [_pair(each) for each in info["confused"]])
    yield from _section("Probably mislabelled, the likeliest first", [_suspect(each) for each in info["suspects"]])


def _pair(pair: dict[str, Any]) -> str:
    return f"{pair['images']:>8}  {' and '.join(pair['classes'])}"


def _suspect(suspect: dict[str, Any]) -> str:
    return f"  {suspect['path']}: learned as {suspect['label']}, looks like {suspect['suggested']}"


def _section(title: str, lines: list[str]) -> Iterator[str]:
    yield ""
    yield f"{title}:" if lines else f"{title}: none"
    yield from lines[:SHOWN]
    if len(lines) > SHOWN:
        yield f"  and {len(lines) - SHOWN:,} more, which --json lists"
