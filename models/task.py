"""What a learner is given: a task, and batches of its images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hcsoinn.models.engine.checkpoints import Checkpoints
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.distributed import BatchShard


@dataclass
class Batch:
    images: Tensor  # [B, 3, size, size], on the device
    labels: Tensor  # [B]; for training only
    backbone: nn.Module
    known: Tensor | None = None  # `frozen`, once computed
    total: int = 0  # the images of a training batch in all processes together

    @property
    def shard(self) -> BatchShard:
        return BatchShard.of(self.total or len(self.images))

    @property
    def frozen(self) -> Tensor:
        """The untouched backbone's features [B, D]. For a test view they are computed once in a whole run."""
        if self.known is None:
            with torch.no_grad():
                self.known = self.backbone(self.images)
        return self.known


@dataclass(frozen=True)
class Task:
    index: int  # from 0
    classes: range  # the new labels; all lower ones are known
    ids: np.ndarray  # its training images
    loader: Loader
    embed: Callable[[np.ndarray, Sequence[int]], Tensor]  # ids, segments → [ids, segments, D], as the learner is now
    backbone: nn.Module
    checkpoints: Checkpoints | None = None  # where the training loop saves each epoch

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.loader.split.labels[self.ids]).to(self.loader.machine.device, torch.long)

    def features(self, segments: Sequence[int]) -> Tensor:
        """Of the task's images under the test view: [images, segments, D]."""
        return self.embed(self.ids, segments)

    def shuffled(self, batch_size: int) -> list[np.ndarray]:
        """One epoch, as batches of ids."""
        return np.split(self.ids[torch.randperm(len(self.ids)).numpy()], range(batch_size, len(self.ids), batch_size))

    def augmented(self, batches: Sequence[np.ndarray], start: int = 0) -> Iterator[Batch]:
        """Training views, from the batch at `start` on. Under `torchrun` each holds this process's shard alone."""
        loaded = zip(batches[start:], self.loader(batches, augment=True, start=start), strict=True)
        return (Batch(images, labels, self.backbone, total=len(ids)) for ids, (images, labels) in loaded)
