"""Checkpoints within a task, so that a stopped run goes on after its last finished epoch.

A task may train in several phases, with any code between them. So a resumed run takes the task from its start, and
each phase loads the weights and the random state that it had reached in place of training again.
"""

import time
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hcsoinn.utils import distributed
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.storage.files import replacing
from hcsoinn.utils.storage.parts import encode, read_state
from hcsoinn.utils.storage.state import State

if TYPE_CHECKING:
    from hcsoinn.models.base import Learner

SLOW_SAVE = 0.5  # seconds. After a slower save, epochs go unsaved until training has taken TRAINING_PER_SAVE times it
TRAINING_PER_SAVE = 20


class Checkpoints:
    """Those of one task: a file for each phase."""

    def __init__(self, folder: Path, task: int) -> None:
        self.paths = (folder / f"task{task}-phase{phase}.safetensors" for phase in count())

    def next_phase(self, learner: Learner, trained: list[nn.Parameter], optimizer: torch.optim.Optimizer) -> Phase:
        return Phase(next(self.paths), learner, trained, optimizer)


class Phase:
    """One call of the training loop. `epochs` is how many of them an earlier process finished."""

    def __init__(
        self, path: Path, learner: Learner, trained: list[nn.Parameter], optimizer: torch.optim.Optimizer
    ) -> None:
        self.path, self.learner, self.trained, self.optimizer = path, learner, trained, optimizer
        self.device = trained[0].device
        own = {*trained, *learner.backbone.parameters()}
        self.others = {name: (each, _checksum(each)) for name, each in learner.named_parameters() if each not in own}
        self.saved: State = distributed.on_rank0(lambda: read_state(path) if path.exists() else {})
        self.epochs: int = self.saved.get("epochs", 0)
        self.due = 0.0  # when the next save is worth its time

    def save(self, epochs: int, last: bool) -> None:
        on_gpu = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        random = list(distributed.all_gather([(torch.get_rng_state(), on_gpu)], torch.device("cpu")))
        distributed.on_rank0(partial(self._write, epochs, last, random))

    @torch.no_grad()
    def restore(self) -> None:
        saved, self.saved = self.saved, {}
        if [each.shape for each in saved["trained"]] != [each.shape for each in self.trained]:
            raise UserError(f"{self.path} does not fit the network; delete it to train that task from its start")
        for parameter, values in zip(self.trained, saved["trained"], strict=True):
            parameter.copy_(values)
        for name, values in saved["others"].items():
            self.learner.get_parameter(name).copy_(values)
        for name, values in saved["buffers"].items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.learner.get_submodule(owner), attribute, values.to(self.device, copy=True))
        moments = {int(index): _copied(own) for index, own in saved["optimizer"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        on_cpu, on_gpu = saved["random"][distributed.rank() % len(saved["random"])]
        torch.set_rng_state(on_cpu.clone())
        if self.device.type == "cuda" and on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu.clone(), self.device)

    def _write(self, epochs: int, last: bool, random: list[tuple]) -> None:
        if (start := time.monotonic()) < self.due and not last:
            return
        state = {
            "epochs": epochs,
            "trained": self.trained,
            # What the objective has changed in place, such as a moving average.
            "others": {name: each for name, (each, start) in self.others.items() if _checksum(each) != start},
            "buffers": {name: each for name, each in self.learner.named_buffers() if not name.startswith("backbone.")},
            "optimizer": {} if last else {str(i): own for i, own in self.optimizer.state_dict()["state"].items()},
            "random": random,  # of each process
        }
        self.path.parent.mkdir(exist_ok=True)
        with replacing(self.path) as file:
            file.write(encode(state))
        if (seconds := time.monotonic() - start) > SLOW_SAVE:
            self.due = time.monotonic() + TRAINING_PER_SAVE * seconds


def _checksum(parameter: Tensor) -> float:
    """By value, as PyTorch does not count a change that is made through `.data`."""
    return parameter.detach().sum(dtype=torch.float64).item()


def _copied(state: State) -> State:
    """The file's tensors are mapped into memory, and the file will be replaced."""
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()}
