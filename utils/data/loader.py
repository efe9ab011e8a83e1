"""From sample ids to batches on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hcsoinn.utils.allocator import keeping_freed_memory
from hcsoinn.utils.data.dataset import Split
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.data.workers import shared_workers
from hcsoinn.utils.distributed import BatchShard
from hcsoinn.utils.machine import Machine

PRELOAD = (__name__, "torchvision.transforms")  # what a worker needs for `_read`
Job = tuple[np.ndarray, np.ndarray | None]  # a batch's ids, and the seeds of its training views
Arrays = tuple[np.ndarray, np.ndarray]  # its 8-bit pixels or stored features, and its labels


@dataclass(frozen=True)
class Loader:
    split: Split
    preprocessing: Preprocessing | None  # None for stored features
    machine: Machine

    def __call__(
        self, batches: Sequence[np.ndarray], augment: bool = False, start: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and int64 labels for each batch of ids, from the one at `start` on.

        Each training view has a seed of its own, so the number of workers and processes changes nothing.
        All seeds are drawn by this call, also those of the batches before `start`.
        Of a training batch, a process gets only its `BatchShard`.
        Test views draw no random number, so a pass for a head cannot shift training.
        """
        jobs = [_training_job(ids) if augment else (ids, None) for ids in batches]
        return self._load(jobs[start:], augment)

    def _load(self, jobs: list[Job], augment: bool) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.machine.device
        scale = self.preprocessing.scaler(device) if self.preprocessing else torch.as_tensor
        # A worker is sent only the samples of the batch that it reads.
        reads = (partial(_read, self.split.take(ids), self.preprocessing, seeds) for ids, seeds in jobs)
        with keeping_freed_memory() if augment and device.type == "cpu" else nullcontext():
            for pixels, labels in self._results(reads, len(jobs)):
                yield scale(_to_device(pixels, device)), _to_device(labels, device)

    def _results(self, reads: Iterable[Callable[[], Arrays]], count: int) -> Iterator[Arrays]:
        if self.machine.workers and self.preprocessing and count > 1:
            return shared_workers(self.machine.workers, PRELOAD).results(reads)
        return (read() for read in reads)


def _training_job(ids: np.ndarray) -> Job:
    rows = BatchShard.of(len(ids)).rows
    return ids[rows], torch.randint(2**32, (len(ids),)).numpy()[rows]


def _read(samples: Split, preprocessing: Preprocessing | None, seeds: np.ndarray | None) -> Arrays:
    """Training views if there are seeds, and otherwise test views."""
    augment = seeds is not None
    view = preprocessing.view(augment) if preprocessing else torch.as_tensor
    min_side = preprocessing.min_side(augment) if preprocessing else None
    views = []
    with torch.random.fork_rng(devices=[], enabled=augment):
        for position, item in enumerate(samples.items):
            if seeds is not None:
                torch.default_generator.manual_seed(int(seeds[position]))
            views.append(view(samples.read(item, min_side)))
    # One layout, whoever read the batch: the layout chooses a convolution's kernel, and so its rounding.
    return torch.stack(views).contiguous().numpy(), samples.labels.astype(np.int64)


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # pinning would otherwise take memory on the current GPU too
        return tensor.pin_memory().to(device, non_blocking=True)
