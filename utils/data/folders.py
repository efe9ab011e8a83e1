"""Image folders: `train/<class>/…` beside `test/<class>/…` or `val/<class>/…`."""

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.log import log

# A format that Pillow may lack is listed too, so that it is refused by name and not skipped in silence.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw"}


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _raise(error: OSError) -> None:
    raise error


def find_images(folder: Path) -> list[str]:
    """The images in and below a folder, in the order of torchvision's ImageFolder."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not _is_clutter(name)]
        found += [(parent, name) for name in names if not _is_clutter(name)]
    return [os.path.join(*file) for file in sorted(found) if os.path.splitext(file[1])[1].lower() in IMAGE_SUFFIXES]


def find_classes(folder: Path) -> dict[str, list[str]]:
    """The images of each class folder, by class name in string order."""
    classes: dict[str, list[str]] = {}
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if not child.is_dir() or _is_clutter(child.name):
            continue
        if images := find_images(child):  # macOS spells an accent as two characters, other systems as one
            classes.setdefault(unicodedata.normalize("NFC", child.name), []).extend(images)
        else:
            log.warning(f"{child} holds no images, and is left out")
    if not classes:
        raise UserError(f"{folder}: no class folders with images; expected {folder / '<class>' / '<image>.jpg'}")
    return classes


def read_folder(folder: Path, open_image: Callable[[str], Image.Image]) -> Dataset:
    """Classes match by name, so a class may have no test images."""
    test_folder = folder / "test" if (folder / "test").is_dir() else folder / "val"
    if not (folder / "train").is_dir() or not test_folder.is_dir():
        raise UserError(f"{folder}: expected train/<class>/<image> beside test/<class>/<image> (or val/)")
    train, test = find_classes(folder / "train"), find_classes(test_folder)
    if strangers := [name for name in test if name not in train]:
        raise UserError(f"{test_folder}: no training images for {', '.join(map(repr, strangers))}")
    label_of = {name: label for label, name in enumerate(train)}

    def split(classes: dict[str, list[str]]) -> Split:
        paths = [path for images in classes.values() for path in images]
        labels = [label_of[name] for name, images in classes.items() for _ in images]
        return Split(np.array(paths, dtype=object), np.array(labels), open_image)

    return Dataset(split(train), split(test), list(train))
