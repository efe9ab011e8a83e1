"""From settings to a backbone, a learner and its transforms."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from hcsoinn.backbone.checkpoints import existing_weights, feature_width, load_checkpoint
from hcsoinn.backbone.vit import ViT
from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.base import Learner
from hcsoinn.models.engine.registry import learner_class
from hcsoinn.models.engine.settings import Settings
from hcsoinn.utils.data.dataset import Dataset
from hcsoinn.utils.data.names import PILOT_SETS, is_feature_file
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.storage.files import file_digest


def digests(settings: Settings, data: Dataset) -> dict[str, str | None]:
    """The content behind the two keys that name files. A named set is large and does not change, so it is not read."""
    weights = settings.backbone_weights
    content = data.digest(read_files=settings.dataset not in PILOT_SETS)
    return {"dataset": content, "backbone_weights": weights and file_digest(existing_weights(weights))}


def make_backbone(settings: Settings, machine: Machine, crop: bool = False) -> Extractor:
    """`crop` is for opening a saved model, whose `image_size` may be one that a new model is refused."""
    if is_feature_file(settings.dataset):
        return Extractor(nn.Identity(), width=0)
    bfloat16 = settings.precision != "float32" and machine.has_bfloat16()
    if settings.precision == "bfloat16" and not bfloat16:
        raise UserError(f"precision: this {machine.device.type} has no bfloat16 in hardware; use float32")
    model: Any = load_checkpoint(settings.backbone_type, settings.backbone_weights, settings.image_size, crop)
    if ViT.can_run(model):
        return ViT(model, model.num_features, bfloat16)
    if settings.needs_vit:
        raise UserError(
            f"backbone_type: {settings.model_name} needs a plain ViT, which {settings.backbone_type} is not"
        )
    return Extractor(model, feature_width(model, settings.image_size), bfloat16)


def make_learner(settings: Settings, backbone: Extractor, n_tasks: int, seed: int) -> Learner:
    torch.manual_seed(seed)
    return learner_class(settings)(settings, cast(ViT, backbone), n_tasks)


def make_preprocessing(learner: Learner) -> Preprocessing | None:
    settings = learner.settings
    if is_feature_file(settings.dataset):
        return None
    chosen = Preprocessing.of_backbone(cast(dict, learner.backbone.model.pretrained_cfg))
    size = settings.image_size or chosen.size
    if settings.preprocessing == "pilot":
        chosen = learner.pilot_preprocessing()
    if settings.dataset == "digits":  # a small crop or a mirror image is no longer that digit
        chosen = replace(chosen, min_area=0.8, mirror=False)
    return replace(chosen, size=size)
