"""`hcsoinn.create` and `hcsoinn.load`. They import PyTorch only once they know that they need it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hcsoinn.models.saved.model import Model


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

    return Model.new(Path(folder), request, settings, Machine.choose(settings.device))


def load(
    folder: str | os.PathLike,
    head: str | None = None,
    device: str | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Model:
    """Open a saved model, on the best device unless one is named.

    `head` chooses among the model's heads. `changes` may give `backbone_weights` and `precision` for this machine.
    """
    from hcsoinn.models.saved.keys import Request
    from hcsoinn.models.saved.model import Model
    from hcsoinn.utils.machine import Machine
    from hcsoinn.utils.storage import model_folder

    request, saved = Request.of(None, changes or {}), model_folder.read(Path(folder))
    settings, _ = request.saved_settings(saved.folder, saved.manifest)
    model = Model.opened(saved, request, settings, Machine.choose(settings.device, device))
    if head:
        model.head = head
    return model
