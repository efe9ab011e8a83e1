"""The paper's comparison with the methods that train on stored images."""

from collections.abc import Sequence
from typing import Any

from hcsoinn.backbone.names import IN21K

from .accuracy import TOPOLOGIES
from .runs import METHODS, REHEARSAL, Run
from .study import HeadTable

TASK_SIZES = {"cifar": 10, "cub": 20, "inr": 20}  # ten tasks each
MEMORY = {"fixed_memory": True, "memory_per_class": 20}


class Table7(HeadTable):
    """Table 7: rehearsal with 20 images a class, against SEMA with HC-SOINN and STAR."""

    datasets = ("cifar", "inr")
    methods = (*REHEARSAL, "sema")
    suited = tuple(METHODS)
    columns = ("Average", "Last", "Images a class", "Images (MB)")

    def runs(self, dataset: str, method: str) -> list[Run]:
        keys = {"backbone_type": IN21K, "init_cls": TASK_SIZES[dataset], "increment": TASK_SIZES[dataset]}
        heads = ("FC", "NME", "FC-student", *TOPOLOGIES)
        return [Run(dataset, method, heads, keys | (MEMORY if method in REHEARSAL else {}))]

    def measure(self, results: Any, head: str) -> Sequence[float | None]:
        facts, n_classes = results.heads[head], sum(results.data.task_sizes)
        return *super().measure(results, head), facts.stored_images / n_classes, facts.stored_image_bytes / 1e6
