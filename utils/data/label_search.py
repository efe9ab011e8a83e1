"""Finding the image that a list means, and the lists that lie beside a folder's images."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from hcsoinn.utils.data.folders import Folder, is_image
from hcsoinn.utils.data.splits import SplitName, split_name

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".json")
MAX_LISTS = 200  # files that are looked into, in one folder
SAMPLE_BYTES = 1 << 14  # of each


class ImageIndex:
    """The images below a folder by their names. Lists often leave out the folder, or the suffix."""

    def __init__(self, root: Path, folder: Folder | None = None) -> None:
        self.root, self._folder = root, folder

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for path in (self._folder or Folder.scan(self.root)).images:
            images[stem(path)].append(path)
        return dict(images)

    def find(self, given: str, label_file: Path) -> list[str]:
        """The file at a path relative to the list, or else every image whose path ends like that."""
        given = given.replace("\\", "/")
        for spelling in (given, unicodedata.normalize("NFD", given), _composed(given)):
            if os.path.isfile(path := str(label_file.parent / spelling)):
                return [path]
        if os.path.isabs(given):
            return []
        ending = "/" + _composed(given).removeprefix("./")
        found = []
        for path in self.by_stem.get(stem(given), ()):
            whole = "/" + _composed(path).replace(os.sep, "/")
            if (whole if is_image(given) else os.path.splitext(whole)[0]).endswith(ending):
                found.append(path)
        if len(found) > 1:  # train/1.jpg and test/1.jpg
            is_test = _is_test(split_name(label_file.stem))
            return [path for path in found if _is_test(split_of(path, self.root)) == is_test] or found
        return found


def stem(path: str) -> str:
    name = _composed(path).replace("\\", "/").rpartition("/")[2]
    return os.path.splitext(name)[0] if is_image(name) else name


def split_of(path: str, root: Path) -> SplitName | None:
    """What the folders between `root` and an image say of its split. The first with a split's name counts."""
    prefix, path = os.path.join(os.path.abspath(root), ""), os.path.abspath(path)
    folders = path.removeprefix(prefix).split(os.sep)[:-1] if path.startswith(prefix) else []
    return next(filter(None, map(split_name, folders)), None)


def _is_test(split: SplitName | None) -> bool:
    return split is not None and not split.is_train


def find_lists(folder: Folder, index: ImageIndex) -> list[Path]:
    """The text files that name a folder's images, in it or in a sub-folder without images, such as `meta/`."""
    lists = []
    for place in (folder, *folder.bare):
        files = [Path(path) for path in place.others if path.lower().endswith(LIST_SUFFIXES)]
        # A file named after one image is its caption or its boxes, and a submission's labels are made up.
        files = [path for path in files if path.stem not in index.by_stem and "submission" not in path.name.lower()]
        lists += [path for path in files[:MAX_LISTS] if path.is_file() and _names_images(path, index)]
    return sorted(lists, key=lambda path: LIST_SUFFIXES.index(path.suffix.lower()))


def sample(path: Path) -> str:
    """The start of a file, whatever its encoding: one that is not UTF-8 must be noticed, so that it can be refused."""
    with path.open("rb") as file:
        return file.read(SAMPLE_BYTES).decode(errors="ignore").replace("\0", "")


def _names_images(path: Path, index: ImageIndex) -> bool:
    lines = sample(path).splitlines()
    if lines and "path,rank,label,score" in lines[0]:  # the answers of `predict`
        return False
    lines = [line for line in lines if line.strip()]
    cells = ([*re.split(r'[,;\t"]', line), *re.split(r"[,\s]", line)] for line in lines)
    naming = sum(any(stem(cell.strip()) in index.by_stem for cell in row) for row in cells)
    return 2 * naming >= len(lines) > 0


def _composed(text: str) -> str:
    """macOS spells an accent as two characters, other systems as one."""
    return unicodedata.normalize("NFC", text)
