"""From sample ids to batches on the device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hcsoinn.utils.data.dataset import Split
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.distributed import BatchShard
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine


@dataclass(frozen=True)
class Loader:
    split: Split
    preprocessing: Preprocessing | None  # None for stored features
    machine: Machine

    def __call__(
        self, batches: Sequence[np.ndarray], augment: bool = False, start: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels for each batch of ids, from the one at `start` on.

        Each training view has a seed of its own, so the number of workers and processes changes nothing.
        All seeds are drawn by this call, also those of the batches before `start`.
        Of a training batch, a process gets only its `BatchShard`.
        Test views draw no random number, so a pass for a head cannot shift training.
        """
        jobs = [_training_job(ids) if augment else (ids, None) for ids in batches]
        return self._load(jobs[start:], augment)

    def _load(self, jobs: list[tuple[np.ndarray, np.ndarray | None]], augment: bool) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.machine.device
        view = self.preprocessing.view(augment) if self.preprocessing else torch.as_tensor
        scale = self.preprocessing.scaler(device) if self.preprocessing else torch.as_tensor
        workers = min(self.machine.workers, len(jobs) // 2) if self.preprocessing else 0
        for loaded in DataLoader(
            _Batches(self.split, view, jobs),
            batch_size=None,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        ):
            if isinstance(loaded, UserError):
                raise loaded
            pixels, labels = (tensor.to(device, non_blocking=True) for tensor in loaded)
            yield scale(pixels), labels


def _training_job(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    rows = BatchShard.of(len(ids)).rows
    return ids[rows], torch.randint(2**32, (len(ids),)).numpy()[rows]


@dataclass(frozen=True)
class _Batches(Dataset):
    split: Split
    view: Callable[[Any], Tensor]
    jobs: list[tuple[np.ndarray, np.ndarray | None]]  # ids, and the seeds of their training views

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor] | UserError:
        ids, seeds = self.jobs[index]
        views = []
        with torch.random.fork_rng(devices=[]):
            for position, item in enumerate(self.split.items[ids]):
                if seeds is not None:
                    torch.default_generator.manual_seed(int(seeds[position]))
                try:
                    views.append(self.view(self.split.open(item)))
                except UserError as error:
                    return error  # raised in a worker, it would arrive wrapped in a traceback
        return torch.stack(views), torch.from_numpy(self.split.labels[ids]).long()
