"""Image folders: a folder for each class, perhaps under `train/` and `test/`."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.log import log

Classes = dict[str, list[str]]  # the paths of each class's images, by its name

# A format that Pillow may lack is listed too, so that it is refused by name and not left out.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw"}
CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}  # left by macOS, Synology and Windows
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # the first that is there is used


def class_name(text: str) -> str:
    """macOS spells an accent as two characters, other systems as one."""
    return unicodedata.normalize("NFC", text)


def listing(folder: str | Path) -> tuple[list[str], list[str]]:
    """The names of a folder's sub-folders and of its files, in string order, without hidden ones and clutter."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


class Search:
    """A search for images, which tells at its end what other files it met."""

    def __init__(self) -> None:
        self.others: dict[str, str] = {}  # the first file of each suffix

    def images(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        """The images in a folder, and then those below it."""
        if (place := os.path.realpath(folder)) in above:  # a link to a folder that it lies in
            return
        folders, files = listing(folder)
        for name in files:
            if is_image(name):
                yield os.path.join(folder, name)
            else:
                self.others.setdefault(os.path.splitext(name)[1].lower(), os.path.join(folder, name))
        for name in folders:
            yield from self.images(os.path.join(folder, name), (*above, place))

    def report(self) -> None:
        if self.others:
            log.warning(f"Files not named as images are left out, such as {', '.join(self.others.values())}")


def find_classes(folder: Path) -> Classes:
    """Classes and images come in the order of torchvision's ImageFolder."""
    classes: Classes = {}
    search, (folders, files) = Search(), listing(folder)
    for name in folders:
        if not (images := sorted(search.images(str(folder / name)), key=os.path.split)):
            log.warning(f"{folder / name} holds no images, and is left out")
        elif any(unicodedata.category(letter) == "Cs" for letter in name):
            raise UserError(f"{folder}: the name {name!r} is not valid text; rename that folder")
        else:
            classes.setdefault(class_name(name), []).extend(images)
    search.report()
    if not classes:
        raise UserError(f"{folder}: no class folders with images; expected {folder / '<class>' / '<image>.jpg'}")
    if loose := [*filter(is_image, files)]:
        log.warning(f"Images in no class folder are left out: {len(loose)}, such as {folder / loose[0]}")
    return classes


def find_splits(folder: Path) -> tuple[Path, Path | None]:
    """Where the training classes are, and the test classes if there are any. Beside others, `train` is a class."""
    children = {name.lower(): folder / name for name in listing(folder)[0]}
    train, test = (next(filter(None, map(children.get, names)), None) for names in (TRAIN_NAMES, TEST_NAMES))
    if train and (test or len(children) == 1):
        return train, test
    if train and not any(map(is_image, (inside := listing(train))[1])):
        for other in children.values():
            if other != train and set(inside[0]) & set(listing(other)[0]):
                raise UserError(f"{folder}: {other.name} may be a class or a split; name it test, or give {train}")
    return folder, None
