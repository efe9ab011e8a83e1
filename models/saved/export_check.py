"""The check of an exported file against its model, before the file is written."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from hcsoinn.models.saved.model import TorchNetwork
from hcsoinn.models.saved.onnx_model import INPUT, OnnxNetwork
from hcsoinn.models.saved.predictor import Answer, Network
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.data.images import ImageSource, fingerprint, open_image
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.log import progress
from hcsoinn.utils.storage.state import as_array

ROUNDING = 1e-3  # between two float32 routes, relative to the largest value
LEAST_COSINE = 0.98  # between the int8 embedding and the model's, for the median image
COUNT, COUNT_INT8 = 8, 32  # images, where the user gives none
PATTERN_SIDES = (3, 6, 12, 24)  # random colours along a side


class Samples(NamedTuple):
    images: Sequence[ImageSource]
    kind: str  # as the report calls them
    advice: str = ""

    @classmethod
    def of(cls, network: TorchNetwork, photos: Sequence[str], int8: bool) -> Self:
        if photos:
            return cls(photos, "images")
        count = COUNT_INT8 if int8 else COUNT
        advice = " New photos are a harder test: give some with --check." if int8 else ""
        if learned := _learned_photos(network, count):
            return cls(learned, "learned photos", advice)
        return cls(_patterns(COUNT), "random patterns, as no learned photo was found", advice)


def check_export(
    file: OnnxNetwork, model: TorchNetwork, calibration: Calibration | None, samples: Samples, int8: bool
) -> str:
    """Refuse a file that is not the model, and otherwise say how often their answers agree."""

    def expect(holds: object, fault: str) -> None:
        if not holds:
            raise UserError(f"{file.path} was not written, as it failed its check: {fault}")

    (scores, embeddings), (own_scores, own_embeddings) = (_answers(each, samples.images) for each in (file, model))
    if int8:
        cosines = torch.cosine_similarity(torch.from_numpy(embeddings), torch.from_numpy(own_embeddings))
        typical = float(cosines.median())
        fault = f"in 8 bits its embeddings have a cosine of only {typical:.3f} to the model's; export without --int8"
        expect(typical >= LEAST_COSINE, fault)
    else:
        expect(_is_close(embeddings, own_embeddings), "its embeddings differ from the model's")
    # Both heads get the file's embeddings, so this is as strict for int8 as for float32.
    expect(_is_close(scores, _head_scores(model, embeddings)), f"its scores differ from those of {model.head}")

    view = file.preprocessing
    images = (open_image(image, min_side=view.min_side()) for image in (samples.images[0], *_patterns(2)))
    pixels = np.stack([view.pixels(image) for image in images])
    batch_scores, batch_embeddings, *calibrated = file.session.run(None, {INPUT: pixels})
    is_same = _is_close(batch_scores[0], scores[0]) and _is_close(batch_embeddings[0], embeddings[0])
    expect(is_same, "an image's answer depends on the others in its batch")
    if calibration:
        probabilities, known = calibrated
        expect(_is_close(probabilities, calibration.probabilities(batch_scores)), "its probabilities differ")
        expect(np.array_equal(known, calibration.is_known(batch_scores)), "its known flags differ")

    same = scores.argmax(axis=1) == own_scores.argmax(axis=1)
    report = f"Its answers agree with the model's on {same.sum()} of {len(same)} {samples.kind} ({same.mean():.1%})."
    return report + samples.advice


def _answers(network: Network, images: Sequence[ImageSource]) -> tuple[np.ndarray, np.ndarray]:
    answers: list[Answer] = []
    for _, answer in chain.from_iterable(network.answers(progress(images, "checking"))):
        if isinstance(answer, UserError):
            raise answer
        answers.append(answer)
    return np.stack([each.scores for each in answers]), np.stack([each.embedding for each in answers])


@torch.no_grad()
def _head_scores(model: TorchNetwork, embeddings: np.ndarray) -> np.ndarray:
    features = torch.from_numpy(embeddings).unflatten(1, (len(model.state.learner.segments), -1))
    return as_array(model.state.scores(features, model.head).float())


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=ROUNDING * largest)


def _learned_photos(network: TorchNetwork, count: int) -> list[ImageSource]:
    """Those that the model stores, or that still lie where they were learned. Fingerprints make the order random."""
    index = network.state.index

    def find(id_: int) -> ImageSource | None:
        path = index.paths[id_]
        with suppress(UserError):
            if os.path.isfile(path) and fingerprint(path) == index.fingerprints[id_]:
                return path
        return index.pixels.get(id_)

    found = map(find, index.in_order(index.ids).tolist())
    return list(islice((image for image in found if image is not None), count))


def _patterns(count: int) -> list[Image.Image]:
    rng = np.random.default_rng(0)
    sides = (PATTERN_SIDES[index % len(PATTERN_SIDES)] for index in range(count))
    return [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in sides]
