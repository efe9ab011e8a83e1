"""The machine that a run uses. It is described on the command line, and is no part of the experiment."""

import os
import platform
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import torch

from hcsoinn import __version__
from hcsoinn.utils import distributed
from hcsoinn.utils.config.devices import device_name
from hcsoinn.utils.errors import UserError

MAX_WORKERS = 64  # each is a Python process that imports PyTorch


def _own_device(names: list[str]) -> torch.device:
    """Under `torchrun` each process has a GPU of its own: the config's, if it names enough, or else the next one."""
    if len(names) >= distributed.local_size() or names[0] == "cpu":
        return torch.device(names[distributed.local_rank() % len(names)])
    return torch.device("cuda", (torch.device(names[0]).index or 0) + distributed.local_rank())


@dataclass(frozen=True)
class Machine:
    device: torch.device
    workers: int  # processes that decode images
    notice: str = ""

    @classmethod
    def choose(cls, configured: list[str] | None, demanded: str | None = None, workers: int | None = None) -> Self:
        """The device that the command line demands, or else the config's if it is there, or else the best one."""
        # `device_count` asks NVML, which also counts GPUs that CUDA cannot use, as under a driver that is too old.
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        best = "cuda" if gpus else "cpu"
        names = [device_name(demanded)] if demanded else configured or [best]
        device, notice = _own_device(names), ""
        if device.type == "cuda" and (device.index or 0) >= gpus:
            if demanded:
                raise UserError(f"--device {demanded}: PyTorch can use {gpus} GPUs on this machine")
            if 0 < gpus < distributed.local_size():
                raise UserError(
                    f"torchrun started {distributed.local_size()} processes, and this machine has {gpus} GPUs"
                )
            device, notice = _own_device([best]), f"The config asks for {device}, which is not here: running on {best}"
        elif len(names) > distributed.local_size():
            notice = f"Running on {device}. To use {len(names)} devices, start {len(names)} processes with torchrun"
        if workers is None:  # on a CPU, workers would only take cores from the network
            cores = (os.process_cpu_count() or 1) // distributed.local_size()
            workers = min(8, max(1, cores - 1)) if device.type == "cuda" else 0
        elif workers > MAX_WORKERS:
            raise UserError(f"--workers {workers}: at most {MAX_WORKERS}")
        return cls(device, workers, notice)

    @contextmanager
    def in_use(self) -> Iterator[Self]:
        """Around a command's work."""
        if self.device.type == "cuda":  # or else pinned memory, streams and collectives would go to GPU 0
            torch.cuda.set_device(self.device.index or 0)
        try:
            with distributed.process_group(self.device):
                yield self
        except torch.OutOfMemoryError:
            raise UserError(f"{self.device} ran out of memory: lower batch_size, or share it with torchrun") from None

    def has_bfloat16(self) -> bool:
        """In hardware. Emulated, it is slower than float32."""
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.cpu._is_avx512_bf16_supported()

    def describe(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "hcsoinn": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "torchvision", "timm", "numpy", "scipy", "pillow")},
            "device": str(self.device),
            "hardware": torch.cuda.get_device_name(self.device) if on_gpu else platform.machine(),
            "threads": torch.get_num_threads(),
            "processes": distributed.world_size(),
        }


class Stopwatch:
    """Seconds by phase, with the device's queued work counted in the phase that queued it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds[phase] += time.perf_counter() - start
