"""The processes that `torchrun` started. Each holds the whole model, and takes a share of the images.

Without `torchrun` there is one process, and every function here hands back what it was given.
"""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hcsoinn.utils.errors import UserError

Gradients = dict[nn.Parameter, Tensor]
# The others wait while one process downloads or checks a data set, and NCCL's own limit is ten minutes.
# Nobody waits for a process that has died, as `torchrun` then ends the rest.
TIMEOUT = timedelta(hours=12)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if not launched():
        yield
        return
    if device.type == "cuda":
        dist.init_process_group("nccl", timeout=TIMEOUT, device_id=torch.device("cuda", device.index or 0))
    else:
        dist.init_process_group("gloo", timeout=TIMEOUT)
    try:
        with redirect_stdout(sys.stdout if is_main() else io.StringIO()):
            yield
    finally:
        dist.destroy_process_group()


def launched() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def local_rank() -> int:
    """This process's place among those of its machine."""
    return int(os.environ["LOCAL_RANK"]) if launched() else 0


def local_size() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if launched() else 1


def rank() -> int:
    return dist.get_rank() if _active() else 0


def world_size() -> int:
    return dist.get_world_size() if _active() else 1


def is_main() -> bool:
    """The first process alone prints and writes."""
    return rank() == 0


def broadcast[T](value: T) -> T:
    """The value of rank 0. Tensors in it must be on the CPU."""
    box = [value]
    if _active():
        dist.broadcast_object_list(box)
    return box[0]


def on_rank0[T](work: Callable[[], T]) -> T:
    """Have rank 0 alone do the work, as it alone needs the files. All get its result, or its refusal."""
    try:
        outcome: Any = work() if is_main() else None
    except (UserError, OSError) as error:
        outcome = error
    if isinstance(outcome := broadcast(outcome), Exception):
        raise outcome
    return outcome


@contextmanager
def main_process_first() -> Iterator[None]:
    """The first process of each machine goes through the block before the others do."""
    if _active() and local_rank():
        dist.barrier()
    yield
    if _active() and not local_rank():
        dist.barrier()


def all_gather(records: Iterable[tuple], device: torch.device) -> Iterable[tuple]:
    """The records of all processes, with the tensors among their fields on the device."""
    if not _active():
        return records

    def moved(record: tuple, place: torch.device | str) -> tuple:
        return tuple(field.to(place) if isinstance(field, Tensor) else field for field in record)

    by_rank: list[Any] = [None] * world_size()
    dist.all_gather_object(by_rank, [moved(record, "cpu") for record in records])
    return [moved(record, device) for own in by_rank for record in own]


@dataclass(frozen=True)
class BatchShard:
    """This process's rows of a batch. If the batch is too small to give it any, it repeats one that does not count."""

    total: int
    start: int
    count: int

    @classmethod
    def of(cls, total: int) -> Self:
        start, stop = (total * place // world_size() for place in (rank(), rank() + 1))
        return cls(total, start, stop - start)

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + max(self.count, 1))

    def all_gather(self, part: Tensor) -> Tensor:
        """A value for each image, [rows, …] → [total, …], without a gradient."""
        if not _active():
            return part.detach()
        whole = part.new_zeros(self.total, *part.shape[1:])
        whole[self.start : self.start + self.count] = part.detach()[: self.count]
        dist.all_reduce(whole)
        return whole

    def mean(self, value: Tensor) -> Tensor:
        """From a mean over these rows to the mean over the batch, without a gradient."""
        if not _active():
            return value.detach()
        value = value.detach() * (self.count / self.total)
        dist.all_reduce(value)
        return value

    def mean_gradients(self, grads: Gradients, parameters: list[nn.Parameter]) -> Gradients:
        """The same for gradients, in one exchange. A parameter that no process reached stays absent."""
        if not _active():
            return grads
        reached = parameters[0].new_tensor([parameter in grads for parameter in parameters])
        parts = [reached, *(grads[p].flatten() if p in grads else p.new_zeros(p.numel()) for p in parameters)]
        reached, *parts = self.mean(torch.cat(parts)).split([len(part) for part in parts])
        return {p: part.view_as(p) for p, part, used in zip(parameters, parts, reached.tolist(), strict=True) if used}

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _shard.set(self)
        try:
            yield
        finally:
            _shard.reset(token)


_shard: ContextVar[BatchShard | None] = ContextVar("shard", default=None)


class Dropout(nn.Dropout):
    """It draws the mask of the whole batch, so an image's does not depend on the number of processes."""

    def forward(self, x: Tensor) -> Tensor:
        shard = _shard.get()
        if shard is None or not (self.training and self.p):
            return super().forward(x)
        return x * super().forward(x.new_ones(shard.total, *x.shape[1:]))[shard.rows]
