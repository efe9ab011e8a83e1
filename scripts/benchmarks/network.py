"""The ViT against stock timm in float32: embedding, and the forward and backward pass that trains a prompt."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hcsoinn.backbone.checkpoints import load_checkpoint
from hcsoinn.backbone.vit import ViT
from hcsoinn.models.engine.embedding import BATCH_SIZE
from hcsoinn.utils.report.tables import Number, Table

from .timing import Bench, count, ms


def _pass(network: Callable[[Tensor], Tensor], images: Tensor) -> None:
    features = network(images)
    if features.requires_grad:
        features.sum().backward()


def network(bench: Bench) -> Table:
    device = bench.machine.device
    stock: Any = load_checkpoint(bench.backbone, bench.weights).to(device)
    precisions = (False, True) if bench.machine.has_bfloat16() else (False,)
    ours = [ViT(deepcopy(stock), stock.num_features, bfloat16) for bfloat16 in precisions]
    models: list[Any] = [stock, *(vit.model for vit in ours)]
    rows: list[list[str | Number]] = []
    for work, size in (("Embedding", 1), ("Embedding", BATCH_SIZE[device.type]), ("Training", BATCH_SIZE[device.type])):
        images = torch.rand(size, *stock.pretrained_cfg["input_size"], device=device)
        for model in models:
            model.cls_token.requires_grad_(work == "Training")  # the gradient then runs through every block
        times = bench.best(*(partial(_pass, each, images) for each in (stock, *ours)))
        rows.append([work, count(size), *(ms(seconds / size) for seconds in times)])
    return Table(["Work", "Batch", "Stock timm (ms an image)", *(f"Ours, {vit.precision}" for vit in ours)], rows)
