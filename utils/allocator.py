"""Spares a training step on the CPU its page faults.

glibc maps each block above 32 MiB afresh and unmaps it when it is freed, and a ViT-B's activations in batches of 48
are that large. Every step then has the kernel clear the same gigabytes again. Other C libraries are left alone.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # see mallopt(3)
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# Any call of mallopt stops glibc adjusting its thresholds, so they are left where it takes them in the end.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}

_lock = RLock()
_users = 0


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Inside, freed memory stays with the process for its next use. After the last such block it is given back."""
    _count_users(+1)
    try:
        yield
    finally:
        _count_users(-1)


def _count_users(change: int) -> None:
    global _users
    if platform.libc_ver()[0] != "glibc":
        return
    with _lock:
        _users += change
        libc = ctypes.CDLL(None)
        for parameter, value in (KEEPING if _users else USUAL).items():
            libc.mallopt(parameter, value)
        if not _users:
            libc.malloc_trim(0)
