"""Class names as people type them. Two spellings of one name never become two classes."""

import re
import unicodedata
from collections.abc import Iterable

from hcsoinn.utils.errors import UNPRINTABLE, UserError

MAX_NAME = 255  # characters, which is also the most that a folder's name can have


def class_name(text: str) -> str:
    """Without what nobody can see: spaces at the ends, kinds of space, and macOS's accents of two characters."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").split())


def checked_name(text: str, where: object) -> str:
    """The name of a class that a user gave, or an error that starts with `where`."""
    if control := UNPRINTABLE.search(text):
        kind = "is not valid text" if unicodedata.category(control[0]) == "Cs" else "holds a control character"
        raise UserError(f"{where}: the class name {text[:60]!r} {kind}")
    if not 0 < len(name := class_name(text)) <= MAX_NAME:
        raise UserError(f"{where}: a class name has 1 to {MAX_NAME} characters, got {text[:60]!r}")
    return name


def name_key(text: str) -> str:
    """What near names share. They differ in case, or in the space, hyphen or underscore between two words."""
    name = unicodedata.normalize("NFKC", class_name(text))
    if len(name) == 1:  # the letters a and A are two classes of handwriting
        return name
    return re.sub(r"(?<=[^\W_])[ _-]+(?=[^\W_])", " ", name.casefold())


def match_names(names: Iterable[str], known: Iterable[str], where: object) -> dict[str, str]:
    """The class that each name stands for: a known one as it is spelled there, or a new one.

    A name that is only near a known one, or near another new one, is refused with both.
    """
    spellings = {name: name for name in known}
    spellings = {class_name(name): name for name in spellings} | spellings
    near = {name_key(name): name for name in spellings.values()}
    matches = {}
    for given in dict.fromkeys(names):
        name = spellings.get(given) or spellings.get(class_name(given))
        if name is None:
            name = checked_name(given, where)
            if (other := near.setdefault(name_key(name), name)) != name:
                remedy = "spell them alike if they are one class, or rename one"
                raise UserError(f"{where}: {given!r} is nearly the class {other!r}; {remedy}")
        matches[given] = name
    return matches
