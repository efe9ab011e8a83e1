"""`evaluate`: how a model does on labelled images. Those of classes that it lacks should be turned away."""

from itertools import chain
from pathlib import Path

import numpy as np

from hcsoinn.models.saved.predicting import best_columns, calibration_or_notice
from hcsoinn.models.saved.predictor import Network
from hcsoinn.utils.data.images import open_image, unreadable_images
from hcsoinn.utils.data.labelled import as_split, read_labelled
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.report.confusion import FORMATS, class_table, is_confusion_plot, plot_confusion
from hcsoinn.utils.report.log import log, progress
from hcsoinn.utils.report.metrics import accuracy
from hcsoinn.utils.report.tables import format_number


def check_plot(picture: Path) -> None:
    if picture.suffix.lower() not in FORMATS or not picture.parent.is_dir():
        raise UserError(f"--plot {picture}: expected a file in an existing folder, ending in {' or '.join(FORMATS)}")
    if picture.exists() and not is_confusion_plot(picture):
        raise UserError(f"--plot {picture}: that is no confusion matrix of ours, so it is kept; choose another name")


def evaluate_files(network: Network, source: Path, picture: Path, known_rate: float) -> None:
    whole, held_out = read_labelled(source, network.classes)
    classes = held_out or whole
    if held_out:
        log.info(f"{source} is split: only its test images are used")
    strangers = sorted(classes.keys() - set(network.classes))
    images = as_split(classes, [*network.classes, *strangers], open_image)

    rows, tops, faults = [], [], []
    for _, answer in chain.from_iterable(network.answers(progress(images.items, "evaluating"))):
        if isinstance(answer, UserError):
            faults.append(answer)
        else:
            rows.append(best_columns(answer.scores, 5))
            tops.append(answer.scores.max())
    if faults:
        raise unreadable_images(faults)

    known = images.labels < len(network.classes)
    ranked, labels = np.array(rows)[known], images.labels[known]
    if known.any():
        hits = ranked == labels[:, None]
        log.info(class_table(labels, ranked[:, 0], network.classes))
        log.info(
            f"Accuracy of {network.head} on {len(labels)} images: {format_number(accuracy(hits[:, 0]))} "
            f"(top-{ranked.shape[1]}: {format_number(accuracy(hits.any(axis=1)))})"
        )
    if strangers:
        log.info(f"Images of classes that the model lacks count as unknown: {first_few(map(repr, strangers), 10)}")
    if calibration := calibration_or_notice(network):
        passed = calibration.is_known(np.array(tops)[:, None], known_rate)
        for title, right in (("Known images kept", passed[known]), ("Unknown images turned away", ~passed[~known])):
            if len(right):
                log.info(f"{title}: {right.sum()} of {len(right)} ({format_number(accuracy(right))})")
    if seen := len(set(images.fingerprints()) & network.fingerprints()):
        log.warning(f"The model has learned {seen} of these very images, so it will do worse on new ones.")
    if known.any():
        plot_confusion(labels, ranked[:, 0], network.classes, picture)
        log.info(f"Confusion matrix: {picture}")
