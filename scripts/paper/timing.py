"""Tables 3 and 4: what each head costs in the last task, in training and in inference."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.engine.embedding import BATCH_SIZE, Embedder
from hcsoinn.models.engine.live import LiveSource
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.heads.base import make_heads
from hcsoinn.models.task import Batch
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.machine import Stopwatch
from hcsoinn.utils.report.tables import Table

from .accuracy import LINEAR, TOPOLOGIES, with_kac
from .runs import STAR, Run
from .study import HeadTable

PASSES = 3  # over the test images


class Timing(Callback):
    """Finds the last task's seconds by phase. The tasks before it are the warm-up.

    Each head gets its own features and builds its own nodes, so it takes the time that it would in a run of its own.
    """

    source: LiveSource

    def __init__(self, pipeline: Pipeline[LiveSource]) -> None:
        super().__init__(pipeline)
        self.sources = {name: copy(self.source) for name in pipeline.heads}  # they share the learner and its tasks
        for name, own in self.sources.items():
            own.train = Embedder(own.learner, own.train.loader)
            pipeline.heads[name] = make_heads(own, own.learner.settings)[name]
        self.before: dict[str, float] = {}

    def on_task_end(self, task: TaskData) -> None:
        for name, own in self.sources.items():
            own.keep(self.pipeline.heads[name].stored_images())
        so_far = dict(self.pipeline.clock.seconds)
        if len(self.source.tasks) == self.source.n_tasks:
            self.findings["training"] = {phase: so_far[phase] - self.before.get(phase, 0) for phase in so_far}
            self.findings["inference"] = self._inference(self.source.test.loader)
        self.before = so_far

    @torch.no_grad()
    def _inference(self, test: Loader) -> dict[str, float]:
        """With nothing cached, and without the time to decode images."""
        learner, clock = self.source.learner, Stopwatch(self.source.device)
        size, ids = learner.embed_batch_size or BATCH_SIZE[clock.device.type], np.arange(len(test.split))
        for images, labels in test(np.split(ids, range(size, len(ids), size)) * PASSES):
            with clock("backbone"):
                features = learner.embed(Batch(images, labels, learner.backbone), learner.segments)
            for name, head in self.pipeline.heads.items():
                with clock(name):
                    head.scores(self.source.as_queries(features)).topk(min(5, learner.tasks[-1].stop)).indices.cpu()
        return {phase: seconds / PASSES for phase, seconds in clock.seconds.items()}


class TimingTable(HeadTable):
    datasets, methods, suited = ("cifar",), ("coda_prompt",), LINEAR
    analysis = Timing

    def runs(self, dataset: str, method: str) -> list[Run]:
        return with_kac(Run(dataset, method, ("FC", "NCM", *TOPOLOGIES), STAR))

    def table(self, runs: Sequence[Run]) -> Table:
        table = super().table(runs)
        ours = dict.fromkeys(results.environment.hardware for run in runs for results in run.seeds)
        hardware = f"Seconds in the last task, on {', '.join(ours) or 'no machine'}. The paper's are on an RTX 4090"
        return replace(table, notes=[*table.notes, hardware])


class Table3(TimingTable):
    """Table 3: seconds of training and of inference, with each head."""

    columns = ("Training", "Inference", "Gradient steps", "Building the head", "Building, % of steps")

    def measure(self, results: Any, head: str) -> Sequence[float]:
        training, inference = results.findings.training, results.findings.inference
        steps, building = training["train"], training[f"build {head}"]
        return steps + building, inference["backbone"] + inference[head], steps, building, 100 * building / steps


class Table4(TimingTable):
    """Table 4: seconds of inference in the backbone and in the classifier."""

    columns, style = ("Backbone", "Classifier", "Total", "Classifier, % of total"), ".4f"

    def measure(self, results: Any, head: str) -> Sequence[float]:
        backbone, classifier = results.findings.inference["backbone"], results.findings.inference[head]
        return backbone, classifier, backbone + classifier, 100 * classifier / (backbone + classifier)
