"""Pre-trained weights, from the hub or a local file.

timm is imported where it is used, here and elsewhere, so that a run on features does not wait seconds for it.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hcsoinn.backbone.names import IMAGE_SIZES
from hcsoinn.utils.errors import UserError, first_line

CLASSIFIER_PARTS = {"head", "fc", "classifier", "pre_logits", "AuxLogits"}  # beside those that timm names for a model


def load_checkpoint(
    name: str, weights: str | None = None, image_size: int | None = None, crop: bool = False
) -> nn.Module:
    """timm's model without its classifier, frozen. `weights` is a file that stands in for the hub's.

    `crop` allows a size that is no multiple of the patch. It is for a model that has already learned at that size.
    """
    model = _from_file(name, existing_weights(weights)) if weights else _from_hub(name)
    if not crop:
        _check_patch(model, image_size)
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


def _check_patch(model: Any, image_size: int | None) -> None:
    """Refuse a size of which the patches would leave a margin unread. A ResNet has no patches, and takes any size."""
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", 1)
    patch = patch if isinstance(patch, int) else math.lcm(*patch)
    # A few checkpoints were trained with a margin, such as SigLIP's at 384 pixels in patches of 14.
    if image_size and image_size % patch and image_size != model.pretrained_cfg["input_size"][-1]:
        below = image_size - image_size % patch
        sizes = " or ".join(str(size) for size in (below, below + patch) if size in IMAGE_SIZES)
        raise UserError(f"image_size: {image_size} is not a multiple of the backbone's patch, {patch}; use {sizes}")


def _from_hub(name: str) -> nn.Module:
    import timm

    cached = _cached_file(name)
    overlay = {"file": cached, "custom_load": cached.endswith(".npz")} if cached else None
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay)
    except Exception as error:  # the hub's client raises its own types and those of its HTTP library
        if cached:
            raise UserError(f"backbone_type: {cached} does not load ({first_line(error)}); delete it") from None
        remedy = f"get model.safetensors from https://huggingface.co/timm/{name} and give it as backbone_weights"
        raise UserError(f"backbone_type: {name} could not be downloaded ({first_line(error)}); {remedy}") from None


def _cached_file(name: str) -> str | None:
    """The file that timm downloaded earlier. Left to itself, it asks the hub each time whether there is a newer one."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    config: Any = timm.get_pretrained_cfg(name)
    if not config.hf_hub_id:
        return None
    repository, _, revision = config.hf_hub_id.partition("@")
    listed = config.hf_hub_filename or "pytorch_model.bin"
    safe = listed.replace(".bin", ".safetensors")
    for filename in (safe.replace("pytorch_model", "model"), safe, listed):  # in timm's order
        if isinstance(path := try_to_load_from_cache(repository, filename, revision=revision or None), str):
            return path
    return None


def _from_file(name: str, weights: str) -> nn.Module:
    import timm

    model = timm.create_model(name, num_classes=0)
    try:  # not strict, as the file may hold a classifier too
        report = timm.models.load_checkpoint(model, weights, strict=False, weights_only=True)
    except Exception as error:  # each format's reader has its own types
        raise UserError(f"backbone_weights: {weights} does not load into {name} ({first_line(error)})") from None
    if report and report.missing_keys:
        raise UserError(f"backbone_weights: {weights} is not a {name}: it lacks {report.missing_keys[0]}")
    if report and (extra := _left_over(model, report.unexpected_keys)):
        raise UserError(f"backbone_weights: {weights} is not a {name}: that has no place for {extra[0]:.80}")
    return model


def _left_over(model: Any, keys: list[str]) -> list[str]:
    """The keys that are neither a classifier's, nor of a buffer that timm now computes, such as Swin's masks."""
    named = model.pretrained_cfg["classifier"]
    classifiers = {name.partition(".")[0] for name in ([named] if isinstance(named, str) else named)} | CLASSIFIER_PARTS
    buffers = {f"{path}.{name}".lstrip(".") for path, module in model.named_modules() for name in module._buffers}
    return [key for key in keys if key.partition(".")[0] not in classifiers and key not in buffers]
