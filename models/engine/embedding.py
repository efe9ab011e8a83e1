"""The one feature pass. No image goes through the same weights twice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.base import Learner
from hcsoinn.models.task import Batch
from hcsoinn.utils import distributed
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.report.log import progress

BATCH_SIZE = {"cpu": 16, "cuda": 128}  # a CPU is fastest while the activations fit its cache


class Embedder:
    """A learner's features for the test views of one split, kept until the learner changes their segment."""

    def __init__(self, learner: Learner, loader: Loader) -> None:
        self.learner = learner
        self.loader = loader
        self.rows: dict[int, dict[int, Tensor]] = defaultdict(dict)  # segment → id → [D]
        self.frozen: dict[int, Tensor] = {}  # id → the untouched backbone's feature
        self.keeps_frozen = False  # set it where every image will be embedded again
        self.versions = learner.versions.copy()

    def __call__(self, ids: np.ndarray, segments: Sequence[int]) -> Tensor:
        """[ids, segments, D]"""
        for changed in self.learner.versions - self.versions:
            self.rows[changed].clear()
        self.versions = self.learner.versions.copy()

        wanted, lacking = ids.tolist(), defaultdict(list)
        for id_ in dict.fromkeys(wanted):
            if missing := tuple(segment for segment in segments if id_ not in self.rows[segment]):
                lacking[missing].append(id_)
        for missing, members in lacking.items():
            self._compute(np.array(members), missing)
        return torch.stack([torch.stack([self.rows[segment][id_] for id_ in wanted]) for segment in segments], dim=1)

    def keep(self, ids: set[int]) -> None:
        """Forget every other image."""
        tables = list(self.rows.values())
        if not self.keeps_frozen:
            tables.append(self.frozen)
        for table in tables:
            kept = {id_: table[id_].clone() for id_ in ids & table.keys()}  # a view would hold its whole batch
            table.clear()
            table.update(kept)

    @torch.no_grad()
    def _compute(self, ids: np.ndarray, segments: Sequence[int]) -> None:
        size = self.learner.embed_batch_size or BATCH_SIZE[self.loader.machine.device.type]
        batches = np.split(ids, range(size, len(ids), size))[distributed.rank() :: distributed.world_size()]
        for keys, features, frozen in distributed.all_gather(
            self._embed(batches, segments), self.loader.machine.device
        ):
            for segment, rows in zip(segments, features.unbind(1), strict=True):
                self.rows[segment].update(zip(keys, rows, strict=True))
            if frozen is not None:
                self.frozen.update(zip(keys, frozen, strict=True))

    def _embed(
        self, batches: list[np.ndarray], segments: Sequence[int]
    ) -> Iterator[tuple[list[int], Tensor, Tensor | None]]:
        """For each batch its ids, its features, and its frozen features if they had to be computed."""
        for (images, labels), members in zip(self.loader(batches), progress(batches, "embedding"), strict=True):
            keys = members.tolist()
            known = torch.stack([self.frozen[id_] for id_ in keys]) if all(id_ in self.frozen for id_ in keys) else None
            batch = Batch(images, torch.full_like(labels, -1), self.learner.backbone, known)
            features = self.learner.embed(batch, segments)
            yield keys, features, batch.known if known is None else None
