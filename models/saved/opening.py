"""`hcsoinn.create` and `hcsoinn.load`. They import PyTorch only once they know that they need it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hcsoinn.models.saved.onnx_file import is_onnx
from hcsoinn.utils.errors import UserError

if TYPE_CHECKING:
    from hcsoinn.models.saved.model import Model
    from hcsoinn.models.saved.onnx_model import OnnxModel


def create(
    folder: str | os.PathLike, config: str | os.PathLike | None = None, *, keep_images: bool = False, **keys: Any
) -> Model:
    """A new model, which its first `learn` saves in this new or empty folder.

    Without a `config`, a JSON file or a shipped one, the backbone is frozen and the head is HC-SOINN-W. `keys` are any
    config keys. `keep_images` allows heads and methods that store training images in the model.
    """
    from hcsoinn.models.saved.keys import Request

    request = Request.of(config, keys, keep_images)
    settings, _ = request.new_settings()

    from hcsoinn.models.saved.model import Model
    from hcsoinn.utils.machine import Machine

    return Model.new(Path(folder).absolute(), request, settings, Machine.choose(settings.device))


def load(
    folder: str | os.PathLike,
    head: str | None = None,
    device: str | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Model | OnnxModel:
    """Open a saved model, on the best device unless one is named, or an exported `.onnx` file, without PyTorch.

    `head` chooses among the model's heads. `changes` may give `backbone_weights` and `precision` for this machine.
    """
    if not is_onnx(path := Path(folder).absolute()):  # the program may change its working folder
        return load_folder(path, head, device, changes or {})
    if changes or str(device or "cpu") != "cpu":
        raise UserError(f"{path} runs on the CPU as it was exported, so it takes no other device and no settings")

    from hcsoinn.models.saved.onnx_model import OnnxModel

    model = OnnxModel(path)
    if head and head != model.head:
        raise UserError(f"{path} has only the head {model.head}; export its model again, with --head {head}")
    return model


def check_is_folder(path: Path) -> None:
    if is_onnx(path):
        raise UserError(f"{path}: an ONNX file only predicts and is evaluated; give the folder of a model")


def load_folder(folder: Path, head: str | None, device: str | None, changes: Mapping[str, Any]) -> Model:
    check_is_folder(folder)

    from hcsoinn.models.saved.keys import Request
    from hcsoinn.models.saved.model import Model
    from hcsoinn.utils.machine import Machine
    from hcsoinn.utils.storage import model_folder

    request, saved = Request.of(None, changes), model_folder.read(folder)
    settings, _ = request.saved_settings(saved.folder, saved.manifest)
    model = Model.opened(saved, request, settings, Machine.choose(settings.device, device))
    if head:
        model.head = head
    return model
