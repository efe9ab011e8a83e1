"""The one error that the command line shows without a traceback, and the words that keep it to one short line."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

MAX_LINE = 600  # characters of a message
MAX_ITEM = 180  # of one name or value in it
# Control characters, line separators, marks that reverse the text, and the bytes of a name that is not valid text.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(ValueError):
    """Something that the user can mend. The message names the file or key, and the cause.

    It is one short line whatever it quotes: control characters are escaped, and a long message loses its middle.
    """

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


def escaped(text: str) -> str:
    """Text that can neither start a new line nor give a terminal a command."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = MAX_LINE) -> str:
    """Escaped text of at most `limit` characters. Both ends stay, as the name comes first and the cause last."""
    half = (limit - 3) // 2
    text = escaped(text if len(text) <= 2 * limit else text[:limit] + text[-limit:])
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def first_few(items: Iterable[object], count: int = 3, separator: str = ", ") -> str:
    """A list of any length for a message, as in `a, b, c and 1,997 more`."""
    items = list(items)
    shown = separator.join(one_line(str(item), MAX_ITEM) for item in items[:count])
    return f"{shown} and {len(items) - count:,} more" if len(items) > count else shown


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near."""
    nearest = get_close_matches(word[:MAX_ITEM], list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return one_line(str(error).strip().partition("\n")[0], 200) or type(error).__name__
