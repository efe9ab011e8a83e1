"""States as safetensors files. A part is such a file that is named by its checksum, and so never changes."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.storage.files import replacing
from hcsoinn.utils.storage.state import State, as_array


def encode(state: State, name: str = "") -> bytes:
    """The arrays, with the rest of the state as JSON in the file's metadata."""
    arrays: dict[str, np.ndarray] = {}
    outline = json.dumps(_outline(state, name, arrays))
    return safetensors.numpy.save(arrays, {"state": outline})


def read_state(path: Path) -> State:
    """Arrays come back as tensors that are mapped into memory, and so stay readable after the file is replaced."""
    try:
        with safe_open(path, "pt") as file:

            def filled(node: dict[str, Any]) -> Any:
                return file.get_tensor(node["$tensor"]) if "$tensor" in node else node

            return json.loads(file.metadata()["state"], object_hook=filled)
    except (SafetensorError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)})") from None


def write_part(folder: Path, name: str, state: State) -> str:
    """Write a state, unless the folder has it already, and give its file's name."""
    content = encode(state, name)
    path = folder / f"{name}-{zlib.crc32(content):08x}.safetensors"
    if not path.exists():
        with replacing(path) as file:
            file.write(content)
    return path.name


def read_part(path: Path) -> State:
    checksum = 0
    with path.open("rb") as raw:
        while block := raw.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    if not path.stem.endswith(f"{checksum:08x}"):
        raise UserError(f"{path} does not match its checksum")
    return read_state(path)


def _outline(state: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The state as JSON. Each array moves to `arrays`, and leaves `{"$tensor": its name}` in its place."""
    if isinstance(state, dict):
        if odd := [key for key in state if not isinstance(key, str)]:  # JSON would turn it into text in silence
            raise UserError(f"the state {path} has the key {odd[0]!r}, and only text can be a key")
        return {key: _outline(value, f"{path}/{key}", arrays) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_outline(value, f"{path}/{index}", arrays) for index, value in enumerate(state)]
    if isinstance(state, np.ndarray | torch.Tensor):
        while path in arrays:  # a key may itself hold a slash
            path += "'"
        arrays[path] = np.asarray(as_array(state), order="C")
        return {"$tensor": path}
    return state.item() if isinstance(state, np.generic) else state
