"""Images a second and peak memory of the ViT beside stock timm. The weights are random, so nothing is downloaded."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine.embedding import BATCH_SIZE
from hcsoinn.utils.report.tables import Number, Table

from .timing import Bench, count

WORKS = ("Embedding", "Training a prompt", "Training every weight")
NETWORKS = {"Stock timm": Extractor, "Ours": ViT}  # an Extractor only calls timm's model, under the same autocast


def throughput(bench: Bench) -> Table:
    import timm

    stock: Any = timm.create_model(bench.backbone, num_classes=0).eval()
    size = 2 if bench.quick else BATCH_SIZE[bench.machine.device.type]
    rows: list[list[str | Number]] = []
    for work in WORKS:
        for bfloat16 in (False, True) if bench.machine.has_bfloat16() else (False,):
            for name, kind in NETWORKS.items():
                network = kind(deepcopy(stock), stock.num_features, bfloat16)
                shape = (size, *stock.pretrained_cfg["input_size"])
                rows.append([work, network.precision, name, *_measure(bench, network, work, shape)])
    notes = [f"{bench.backbone} with random weights, in batches of {size}. Training is a step of SGD with momentum."]
    return Table(["Work", "Precision", "Network", "Images/s", "Peak GPU memory (MiB)"], rows, notes)


def _measure(bench: Bench, network: Any, work: str, shape: tuple[int, ...]) -> list[str | Number]:
    """Only this network is on the device, so the peak is its own."""
    device = bench.machine.device
    network.to(device).requires_grad_(work == "Training every weight")
    network.model.cls_token.requires_grad_(work != "Embedding")  # like a prompt's, its gradient crosses every block
    trained: list[nn.Parameter] = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=1e-6, momentum=0.9) if trained else None
    images = torch.rand(shape, device=device)

    def step() -> None:
        features = network(images)
        if optimizer:
            features.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    step()  # the first one chooses the kernels
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    (seconds,) = bench.best(step)
    peak: str | Number = count(torch.cuda.max_memory_allocated(device) >> 20) if on_gpu else "no GPU"
    network.to("meta")  # frees the device now, and not when the collector comes
    return [Number(shape[0] / seconds, style=",.1f"), peak]
