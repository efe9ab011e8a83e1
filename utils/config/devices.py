"""The names of devices."""

import re

from hcsoinn.utils.errors import UserError


def device_name(device: int | str) -> str:
    """`cpu`, `cuda` or `cuda:N`, from those or from PILOT's indices, where -1 is the CPU."""
    name = str(device).lower()
    name = "cpu" if name == "-1" else f"cuda:{name}" if name.isdecimal() else name
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise UserError(f"{device!r} is not a device: use cpu, cuda, or the index of a GPU")
    return name
