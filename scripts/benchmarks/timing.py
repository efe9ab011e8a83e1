"""How every part takes its times."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.tables import Number


@dataclass(frozen=True)
class Bench:
    machine: Machine
    repeats: int
    backbone: str
    weights: str | None
    quick: bool  # the smallest size of each case only

    def sizes(self, *sizes: int) -> Sequence[int]:
        return sizes[:1] if self.quick else sizes

    def best(self, *calls: Callable[[], object], short: bool = False) -> list[float]:
        """The shortest time of each call, in seconds. The calls take turns, and short ones take ten times as many."""
        best = [math.inf] * len(calls)
        for _ in range(self.repeats * (10 if short else 1)):
            for index, call in enumerate(calls):
                start = time.perf_counter()
                call()
                if self.machine.device.type == "cuda":
                    torch.cuda.synchronize(self.machine.device)
                best[index] = min(best[index], time.perf_counter() - start)
        return best


def count(value: int) -> Number:
    return Number(value, style=",d")


def ms(seconds: float) -> Number:
    return Number(1000 * seconds, style=",.2f")
