"""A learner as a feature source."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.base import Learner
from hcsoinn.models.engine.checkpoints import Checkpoints
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.source import FeatureSource, Queries
from hcsoinn.models.heads.subspaces import Subspaces
from hcsoinn.models.task import Task
from hcsoinn.models.training import Diverged
from hcsoinn.utils.data.tasks import TaskData, task_of
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Stopwatch
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage.state import State

if TYPE_CHECKING:
    from hcsoinn.models.engine.recorder import Recorder


class LiveSource(FeatureSource):
    """It trains the learner, and embeds the images of `train` and `test`, which its owner sets before they are read."""

    train: Embedder
    test: Embedder

    def __init__(self, learner: Learner, seed: int, device: torch.device) -> None:
        self.learner = learner.to(device).eval()
        self.seed, self.device, self.clock = seed, device, Stopwatch(device)
        self.width, self.n_tasks = learner.backbone.width, learner.n_tasks
        self.tasks, self.versions = learner.tasks, learner.versions
        self.own_heads = [learner.settings.own_head or "FC", *learner.other_classifiers()]
        self.recorder: Recorder | None = None  # it is shown every feature that is read
        self.checkpoints: Callable[[int], Checkpoints] | None = None  # those of a task

    def advance(self, task: TaskData, will_read: bool = True) -> None:
        learner, index, ids = self.learner, len(self.tasks), task.train_ids
        log.debug(f"All params: {sum(p.numel() for p in learner.parameters())}")
        log.info(f"Learning on {task.classes.start}-{task.classes.stop}")
        with self.clock("train"):
            # A stream of random numbers for each task, so nothing between two tasks can shift it.
            torch.manual_seed(int(np.random.SeedSequence([self.seed, index]).generate_state(1)[0]))
            self.grow(task.classes)
            changed = learner.fit(self._task(index, ids, self.checkpoints and self.checkpoints(index)))
            if not isinstance(changed, Iterable) or not set(changed := list(changed)) <= set(self.segments):
                fault = (
                    f"`fit` must return the segments that it changed, such as self.segments or [], and not {changed}"
                )
                raise UserError(f"{learner.settings.model_name}: {fault}")
            self.versions.update(changed)
        with self.clock("embed training images"):
            wanted = ids if will_read or learner.remembers else ids[:4]  # a few show whether the weights are sound
            if not self.features(wanted, self.space(index)).isfinite().all():
                raise Diverged(f"the features became NaN or infinite in task {index}: lower the learning rate")
        self.remember(ids)

    def grow(self, classes: range) -> None:
        self.tasks.append(classes)
        self.learner.grow(classes)
        self.learner.to(self.device).eval()

    @torch.no_grad()
    def remember(self, ids: np.ndarray) -> None:
        """Show the learner these images without training, each with the task in which its class was new."""
        owners = task_of(self.labels(ids), self.tasks)
        for index in np.unique(owners).tolist():
            self.learner.remember(self._task(index, ids[owners == index]))

    def space(self, task: int) -> range:
        return self.learner.space(task)

    def features(self, ids: np.ndarray, segments: Sequence[int]) -> Tensor:
        features = self.train(ids, segments)
        if self.recorder:
            self.recorder.add_features("train", ids, segments, features)
        return features

    def labels(self, ids: np.ndarray) -> np.ndarray:
        return self.train.loader.split.labels[ids]

    def queries(self, ids: np.ndarray) -> Queries:
        queries = self.as_queries(self.test(ids, self.segments))
        if self.recorder:
            self.recorder.add_queries(ids, queries)
        return queries

    def as_queries(self, features: Tensor) -> Queries:
        """For the features [n, all segments, width] of any images. Each own classifier runs once at most."""
        classifiers = {self.own_heads[0]: self.learner.scores} | self.learner.other_classifiers()
        return Queries(features, cache(lambda name: classifiers[name](features)))

    def test_labels(self, ids: np.ndarray) -> np.ndarray:
        return self.test.loader.split.labels[ids]

    def subspaces(self) -> Subspaces | None:
        return self.learner.subspaces()

    def rehearsed_images(self) -> set[int]:
        return self.learner.stored_images()

    def keep(self, ids: set[int]) -> None:
        self.train.keep(ids)

    def state(self) -> State:
        """All that the learner has learned. The backbone is not part of it."""
        return {name: tensor for name, tensor in self.learner.state_dict().items() if not name.startswith("backbone.")}

    def restore(self, tasks: list[range], state: State) -> None:
        """Take up the `state` of a learner that has been through these tasks."""
        for classes in tasks:
            self.grow(classes)
        for name, buffer in self.learner.named_buffers():
            if name in state:  # some, such as class means, take their size from the data
                buffer.resize_(state[name].shape)
        self.learner.load_state_dict(state | self.learner.backbone.state_dict(prefix="backbone."))
        self.learner.to(self.device).eval()

    def _task(self, index: int, ids: np.ndarray, checkpoints: Checkpoints | None = None) -> Task:
        return Task(index, self.tasks[index], ids, self.train.loader, self.train, self.learner.backbone, checkpoints)
