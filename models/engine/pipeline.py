"""A learner with its heads, and the order of work within a task."""

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.base import Learner
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.heads.registry import make_heads
from hcsoinn.models.task import Task
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Stopwatch
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage.state import State


class Pipeline:
    """One training run and one pass over the images serve every head."""

    def __init__(self, learner: Learner, seed: int, device: torch.device) -> None:
        self.learner = learner.to(device).eval()
        self.heads = make_heads(learner)
        self.seed = seed
        self.device = device
        self.clock = Stopwatch(device)

    @property
    def reads_training_features(self) -> bool:
        return self.learner.remembers or any(head.reads_training_features for head in self.heads.values())

    def learn(self, classes: range, images: Embedder) -> None:
        """Learn the next task: the images of `classes`. Of the others, only the stored ones are read."""
        learner = self.learner
        ids = images.loader.split.ids_of(classes)
        task = Task(len(learner.tasks), classes, ids, images.loader, images, learner.backbone)
        log.debug(f"All params: {sum(p.numel() for p in learner.parameters())}")
        log.info(f"Learning on {classes.start}-{classes.stop}")

        for name, head in self.heads.items():
            with self.clock(f"build {name}"):
                head.prepare(task)
        with self.clock("train"):
            # A stream of random numbers for each task, so nothing between two tasks can shift it.
            torch.manual_seed(int(np.random.SeedSequence([self.seed, task.index]).generate_state(1)[0]))
            self.grow(classes)
            learner.versions.update(learner.fit(task))
        with self.clock("embed training images"):
            wanted = ids if self.reads_training_features else ids[:4]  # a few show whether the weights are sound
            if not images(wanted, learner.space(task.index)).isfinite().all():
                raise UserError(f"the features became NaN or infinite in task {task.index}: lower the learning rate")
        with torch.no_grad():
            learner.remember(task)
            for name, head in self.heads.items():
                with self.clock(f"build {name}"):
                    head.follow(task)
                    head.add(task)
        images.keep(self.stored_images())

    @torch.no_grad()
    def revisit(self, ids: np.ndarray, images: Embedder) -> None:
        """Learn more images of known classes. Nothing trains on them, as that would undo the tasks since."""
        learner, labels = self.learner, images.loader.split.labels[ids]
        for index, classes in enumerate(learner.tasks):
            if len(own := ids[(classes.start <= labels) & (labels < classes.stop)]):
                task = Task(index, classes, own, images.loader, images, learner.backbone)
                learner.remember(task)
                for head in self.heads.values():
                    head.add(task)

    def stored_images(self) -> set[int]:
        return self.learner.stored_images().union(*(head.stored_images() for head in self.heads.values()))

    def state(self) -> dict[str, State]:
        """All that was learned. The backbone is not part of it."""
        weights = self.learner.state_dict()
        return {
            "learner": {name: tensor for name, tensor in weights.items() if not name.startswith("backbone.")},
            "heads": {name: head.state() for name, head in self.heads.items()},
        }

    def restore(self, tasks: list[range], state: dict[str, State]) -> None:
        """Take up the `state` of a pipeline that learned these tasks."""
        for classes in tasks:
            self.grow(classes)
        for name, buffer in self.learner.named_buffers():
            if name in state["learner"]:  # some, such as class means, take their size from the data
                buffer.resize_(state["learner"][name].shape)
        self.learner.load_state_dict(state["learner"] | self.learner.backbone.state_dict(prefix="backbone."))
        self.learner.to(self.device).eval()
        for name, head in self.heads.items():
            head.restore(state["heads"][name])

    def grow(self, classes: range) -> None:
        self.learner.tasks.append(classes)
        self.learner.grow(classes)
        self.learner.to(self.device).eval()

    @torch.no_grad()
    def scores(self, features: Tensor) -> dict[str, Tensor]:
        """Each head's scores [n, classes so far] for features [n, all segments, width]."""
        scores = {}
        for name, head in self.heads.items():
            with self.clock(f"score {name}"):
                scores[name] = head.scores(features)
        return scores
