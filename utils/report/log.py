"""The log and the progress bars. The console shows INFO and above; run.log gets every line."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from hcsoinn.utils.errors import escaped

log = logging.getLogger("hcsoinn")
log.setLevel(logging.DEBUG)
log.propagate = False


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        lines = record.getMessage().split("\n")  # a file's name may hold a command for the terminal
        tqdm.write("\n".join(map(escaped, lines)), file=sys.stdout)  # above the bars
        sys.stdout.flush()


log.addHandler(_Console(logging.INFO))


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # a full disk ends the run, where `logging` would print a traceback for every line


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Copy the log to a file, in PILOT's line shape."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s [%(filename)s] => %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def progress[T](items: Iterable[T], name: str, total: int | None = None) -> Iterable[T]:
    """A bar with the time left, if standard error is a terminal. Under torchrun, only rank 0 draws it."""
    is_main = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"
    return tqdm(items, desc=name, total=total, leave=False, disable=None if is_main else True, dynamic_ncols=True)
