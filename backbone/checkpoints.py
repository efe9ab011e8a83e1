"""Pre-trained weights, from the hub or a local file.

timm is imported where it is used, here and elsewhere, so that a run on features does not wait seconds for it.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hcsoinn.utils.errors import UserError, first_line


def load_checkpoint(name: str, weights: str | None = None, image_size: int | None = None) -> nn.Module:
    """timm's model without its classifier, frozen. `weights` is a file that stands in for the hub's."""
    model = _from_file(name, existing_weights(weights)) if weights else _from_hub(name)
    if image_size and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(image_size, image_size))  # type: ignore[operator]
    return model.requires_grad_(False).eval()


def existing_weights(path: str) -> str:
    if not Path(path).is_file():
        raise UserError(f"backbone_weights: {path} is not a file; set the key to where it is, or to null for the hub's")
    return path


def feature_width(model: Any, image_size: int | None) -> int:
    """Found by a trial, which also shows whether the model takes images of this size."""
    size = image_size or model.pretrained_cfg["input_size"][-1]
    try:
        return model(torch.zeros(1, 3, size, size)).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"image_size: this backbone does not take {size} pixels ({first_line(error)})") from None


def _from_hub(name: str) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client raises its own types and those of its HTTP library
        remedy = f"get model.safetensors from https://huggingface.co/timm/{name} and give it as backbone_weights"
        raise UserError(f"backbone_type: {name} could not be downloaded ({first_line(error)}); {remedy}") from None


def _from_file(name: str, weights: str) -> nn.Module:
    import timm

    model = timm.create_model(name, num_classes=0)
    try:  # not strict, as the file may hold a classifier too
        report = timm.models.load_checkpoint(model, weights, strict=False, weights_only=True)
    except Exception as error:  # each format's reader has its own types
        raise UserError(f"backbone_weights: {weights} does not load into {name} ({first_line(error)})") from None
    if report and report.missing_keys:
        raise UserError(f"backbone_weights: {weights} is not a {name}: it lacks {report.missing_keys[0]}")
    return model
