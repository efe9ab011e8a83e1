"""Cross-validation on a model's kept embeddings. A fold is a copy of the model that has forgotten some images."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from hcsoinn.models.heads.base import Head
from hcsoinn.models.saved.editing import NO_IDS, Edit
from hcsoinn.models.saved.state import ModelState
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.folds import FOLDS, Folds, assign_folds
from hcsoinn.utils.report.log import progress
from hcsoinn.utils.storage.state import as_array
from hcsoinn.utils.topology.temperature import fit_temperature

# A calibration takes about as long for any model that is larger than these.
SAMPLED_IMAGES = 25_000  # in the classes that give up images
HELD_OUT = 4_000  # images; no further fold is begun once there are as many
FITTED_SCORES = 2_000_000  # of held-out images, times classes
FEW_HELD_OUT = 50  # with fewer images, the threshold also rests on what a stranger scores
CHUNK = 1024  # images that are scored at a time


class HeldOut(NamedTuple):
    """What the head made of images that it had not learned. Classes are given by their columns."""

    ids: np.ndarray
    columns: np.ndarray  # of the class that each was learned in
    best: np.ndarray  # of the class with the highest score
    leads: np.ndarray  # of the best other class's score over the own class's; negative for an image that is right


def calibration(state: ModelState, head: str) -> Calibration | None:
    """It is fitted once, on first use. There is none while the model lacks the embeddings."""
    with state.calibrating:
        if head not in state.calibrations:
            state.calibrations[head] = _calibrate(state, head)
        return state.calibrations[head]


def cross_validate(state: ModelState, head: str) -> HeldOut | None:
    """Over every image that can be held out."""
    ids, folds = _folds(state, _usable_classes(state, head))
    parts = []
    for held, columns, scores in _held_out_scores(state, head, ids, folds.mixed):
        is_own = np.arange(scores.shape[1]) == columns[:, None]
        leads = scores.max(axis=1, where=~is_own, initial=-np.inf) - scores[is_own]
        parts.append((held, columns, scores.argmax(axis=1), leads))
    return HeldOut(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def _calibrate(state: ModelState, head: str) -> Calibration | None:
    if not (classes := _usable_classes(state, head)):
        return None
    splittable = [ids for ids in classes if len(ids) > 1]
    count = max(1, int(np.searchsorted(np.cumsum([*map(len, splittable)]), SAMPLED_IMAGES, side="right")))
    ids, folds = _folds(state, splittable[:count])

    expected = max(1, min(len(ids), HELD_OUT), len(ids) // FOLDS)
    step = math.ceil(expected / max(500, FITTED_SCORES // len(state.classes)))
    rows, columns = [np.empty((0, len(state.classes)))], [NO_IDS]
    for _, own, scores in _held_out_scores(state, head, ids, folds.mixed, HELD_OUT):
        rows.append(scores[::step].copy())
        columns.append(own[::step])
    temperature = fit_temperature(np.concatenate(rows), np.concatenate(columns))

    # Photos of another day score lower against every class. That hardly changes the odds between two classes, but the
    # top score falls, so its percentiles come from the harder folds.
    tops = [scores.max(axis=1) for *_, scores in _held_out_scores(state, head, ids, folds.apart, HELD_OUT)]
    held_out, (stranger, learned) = np.concatenate([[], *tops]), _typical_scores(state, head, classes)
    if len(held_out) < FEW_HELD_OUT and state.preprocessing:
        # The classes may themselves be nearly blank, so blank frames count only halfway up to a learned image.
        stranger = float(np.clip(_blank_score(state, head), stranger, max(stranger, (stranger + learned) / 2)))
    return Calibration.of(temperature, held_out, stranger, learned)


@torch.no_grad()
def _blank_score(state: ModelState, head: str) -> float:
    """The top score of a black, a grey, a white or a noisy frame."""
    assert state.preprocessing
    shape = (3, state.preprocessing.size, state.preprocessing.size)
    frames = [*(np.full(shape, level) for level in (0, 128, 255)), np.random.RandomState(0).randint(256, size=shape)]
    features = state.features(torch.from_numpy(np.array(frames, dtype=np.uint8)).to(state.machine.device))
    return float(state.scores(features, head).max())


def _typical_scores(state: ModelState, head: str, classes: list[np.ndarray]) -> tuple[float, float]:
    """The top score of a stranger, and of a learned image.

    A learned image is a stranger to the other classes. With its coordinates shifted, it is one to every class.
    """
    features = state.embeddings.take(np.array([ids[0] for ids in classes[:256]]))
    ranked = np.sort(_scores(state, head, features), axis=1)
    strangers = _scores(state, head, np.roll(features, 1, axis=2)).max(axis=1)
    if ranked.shape[1] > 1:
        strangers = np.maximum(strangers, ranked[:, -2])
    return float(np.median(strangers)), float(np.median(ranked[:, -1]))


def _usable_classes(state: ModelState, head: str) -> list[np.ndarray]:
    """The ids of each class that has all its embeddings, in an order that the content of the images decides."""
    index = state.index
    ids = index.in_order(index.ids)
    lacking = set(index.labels[ids[~state.embeddings.holds(ids)]].tolist())
    if lacking and not all(each.can_forget for each in _heads_behind(state, head).values()):
        return []
    if state.is_frozen and 2 * len(lacking) > len(state.classes):  # these few would not stand for the others
        return []
    classes: dict[int, list[int]] = {}
    for id_, label in zip(ids.tolist(), index.labels[ids].tolist(), strict=True):
        classes.setdefault(label, []).append(id_)
    # The first fingerprint would put large classes first, whereas its last bytes are as good as random.
    usable = [own for label, own in classes.items() if label not in lacking]
    return [np.array(own) for own in sorted(usable, key=lambda own: index.fingerprints[own[0]][::-1])]


def _heads_behind(state: ModelState, name: str) -> dict[str, Head]:
    heads = state.pipeline.heads
    return {name: heads[name]} if heads[name].learns else heads


def _folds(state: ModelState, classes: list[np.ndarray]) -> tuple[np.ndarray, Folds]:
    """The ids of these classes, and the folds of each."""
    if not classes:
        return NO_IDS, Folds(NO_IDS, NO_IDS)
    ids = np.concatenate(classes)
    rows = np.split(np.arange(len(ids)), np.cumsum([*map(len, classes)])[:-1])
    return ids, assign_folds(state.embeddings.take(ids).mean(axis=1), rows)


def _held_out_scores(
    state: ModelState, head: str, ids: np.ndarray, folds: np.ndarray, enough: float = np.inf
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """In chunks: some ids [n], the columns of their classes [n], and their scores [n, classes] without their fold."""
    count = 0
    # A rehearsal method would embed its whole memory again for each fold, and its network has seen the images anyway.
    in_learner = not state.pipeline.heads[head].learns and not state.learner.stored_images()
    for fold in progress(np.unique(folds[folds >= 0]), "cross-validating"):
        held, trial = ids[folds == fold], state.copy()
        trial.pipeline.heads = _heads_behind(trial, head)
        edit = Edit(trial, {})
        edit.hold_out(held, in_learner)
        edit.close()
        for chunk in np.split(held, range(CHUNK, len(held), CHUNK)):
            columns = np.searchsorted(state.labels, state.index.labels[chunk])
            yield chunk, columns, _scores(trial, head, state.embeddings.take(chunk))
        if (count := count + len(held)) >= enough:
            return


@torch.no_grad()
def _scores(state: ModelState, head: str, features: np.ndarray) -> np.ndarray:
    return as_array(state.scores(torch.from_numpy(features).to(state.machine.device), head).float())
