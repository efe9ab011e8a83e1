"""The images in a folder and below it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hcsoinn.utils.data.images import RAW_SUFFIXES
from hcsoinn.utils.errors import first_few
from hcsoinn.utils.report.log import log

Classes = dict[str, list[str]]  # the paths of each class's images, by its name

# A format that Pillow may lack is listed too, so that it is refused by name and not left out.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif", ".hif", ".jxl", *RAW_SUFFIXES}
CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}  # left by macOS, Synology and Windows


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


@dataclass(frozen=True)
class Folder:
    """A folder as it was listed, with all that is below it."""

    path: Path
    own: list[str]  # the paths of the images that lie directly in it
    others: list[str]  # and of its other files
    children: list[Folder]  # the sub-folders that hold images, at any depth
    bare: list[Folder]  # and those that hold none

    @classmethod
    def scan(cls, path: Path, above: tuple[str, ...] = ()) -> Folder:
        if (place := os.path.realpath(path)) in above:  # a link to a folder that it lies in
            return cls(path, [], [], [], [])
        folders, names = listing(path)
        prefix = "" if path == Path() else os.path.join(path, "")
        below = [cls.scan(path / name, (*above, place)) for name in folders]
        return cls(
            path,
            own=[prefix + name for name in names if is_image(name)],
            others=[prefix + name for name in names if not is_image(name)],
            children=[folder for folder in below if folder.own or folder.children],
            bare=[folder for folder in below if not (folder.own or folder.children)],
        )

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def images(self) -> list[str]:
        """All of them, in the order of torchvision's ImageFolder."""
        return sorted((path for folder in self.walk() for path in folder.own), key=os.path.split)

    @property
    def is_nested(self) -> bool:
        """Whether its images lie in sub-folders, but for a stray one such as a preview."""
        if len(self.children) < 2:
            return not self.own
        return len(self.own) < min(len(child.images) for child in self.children)

    def walk(self) -> Iterator[Folder]:
        yield self
        for folder in self.children + self.bare:
            yield from folder.walk()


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
            log.warning(others_notice(self.others.values()))


def others_notice(paths: Iterable[str]) -> str:
    """It names one file of each kind, so that a format which we do not read is never left out in silence."""
    kinds = {os.path.splitext(path)[1].lower(): path for path in sorted(paths, reverse=True)}
    return f"Files not named as images are left out, such as {first_few(sorted(kinds.values()), 10)}"
