"""Opens the data set that the `dataset` key names."""

from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from PIL import Image

from hcsoinn.utils import distributed
from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.data.features import read_features
from hcsoinn.utils.data.folders import Folder, listing
from hcsoinn.utils.data.images import open_image
from hcsoinn.utils.data.labelled import as_dataset, read_dataset
from hcsoinn.utils.data.layouts import class_folders
from hcsoinn.utils.data.names import PILOT_SETS, is_feature_file
from hcsoinn.utils.data.splits import TEST_NAMES
from hcsoinn.utils.data.tasks import arrange
from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.report.log import log


def load_dataset(dataset: str, root: Path) -> Dataset:
    if dataset == "digits":
        return _digits()
    if dataset in PILOT_SETS:
        return _pilot_set(dataset, root)
    path = Path(dataset)
    if not path.exists():
        raise UserError(f"dataset: {path} does not exist")
    return read_features(path) if is_feature_file(dataset) else read_dataset(path)


def _pilot_set(name: str, root: Path) -> Dataset:
    named = PILOT_SETS[name]
    for folder in named.folders:
        if (root / folder / "train").is_dir():
            data = _published_split(root / folder)
            # PILOT defines no subset of ImageNet: unshuffled, it takes the first 100 classes.
            return arrange(data, np.arange(len(data.class_names))[:100]) if name == "imagenet100" else data
    if named.archive is None:
        where = f"put its train/ and test/ class folders in {root / named.folders[0]}, or give --data-root"
        raise UserError(f"dataset: {name} is not here; get it from {named.source} and {where}")
    archive = getattr(import_module("torchvision.datasets"), named.archive)
    try:
        with distributed.main_process_first():  # which downloads it for all
            parts = [archive(root, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        remedy = f"get {archive.filename} from {named.source} and put it in {root}, or give --data-root"
        raise UserError(f"dataset: {name} could not be downloaded ({first_line(error)}); {remedy}") from None
    train, test = (Split(part.data, np.array(part.targets, np.int64), Image.fromarray) for part in parts)
    return Dataset(train, test, parts[0].classes)


def _published_split(folder: Path) -> Dataset:
    """The folders as PILOT reads them, whatever lies beside them."""
    children = {name.lower(): folder / name for name in listing(folder)[0]}
    tests = [children[name] for name in TEST_NAMES if name in children]
    if not tests:  # a split of our own would pass for the published one
        raise UserError(f"dataset: {folder} has train/ but no test/ beside it")
    train, test = (class_folders(Folder.scan(path)) for path in (folder / "train", tests[0]))
    for notice in train.notices + test.notices:
        log.warning(notice)
    return as_dataset(folder, train.train, test.train, partial(open_image, as_pilot=True))


def _digits() -> Dataset:
    """scikit-learn's 1,797 handwritten digits of 8 × 8 pixels. Every fourth is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)[..., None].repeat(3, axis=3)
    whole = Split(pixels, digits.target, Image.fromarray)
    ids = np.arange(len(whole))
    return Dataset(whole.take(ids[ids % 4 != 3]), whole.take(ids[3::4]), list("0123456789"))
