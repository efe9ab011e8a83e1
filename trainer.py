"""An experiment: the loop over seeds and tasks."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from easydict import EasyDict

from hcsoinn.convs.extractor import Extractor
from hcsoinn.models import factory
from hcsoinn.models.embedding import Embedder
from hcsoinn.models.pipeline import Pipeline
from hcsoinn.models.settings import Settings
from hcsoinn.utils.data.catalogue import PILOT_SETS, load_dataset
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.tasks import arrange, class_order, split_classes
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report import pilot_lines, results
from hcsoinn.utils.report.log import log, logging_to, progress
from hcsoinn.utils.report.metrics import History
from hcsoinn.utils.report.plots import plot_curves
from hcsoinn.utils.report.tables import closing_table, figure

SCORING_CHUNK = 8192  # test images, so that the scores of many classes need little memory


class Experiment:
    """A config with its data. Whatever can be refused is refused before anything is written."""

    def __init__(self, settings: Settings, machine: Machine, data_root: Path) -> None:
        self.settings, self.machine = settings, machine
        self.config = settings.model_dump(mode="json")
        self.data = load_dataset(settings.dataset, data_root)
        n_classes = len(self.data.class_names[: settings.max_classes])
        self.tasks = split_classes(n_classes, settings.init_cls, settings.increment)
        self.digests = factory.digests(settings, self.data)

    @cached_property
    def backbone(self) -> Extractor:
        return factory.make_backbone(self.settings, self.machine)

    def run(self, output: Path | None = None) -> list[EasyDict]:
        """The results of each seed. Those that are already in `output` are not run again."""
        output = output or results.default_output(self.config, self.digests)
        results.check_output(output, self.config, self.digests)
        runs = []
        for seed in self.settings.seed:
            folder = output / f"seed_{seed}"
            if (folder / results.FILE).exists():
                log.info(f"Seed {seed} has already finished.")
            else:
                self._run_seed(seed, folder)
            runs.append(results.read_results(folder / results.FILE))
            log.info(f"\n{closing_table(runs[-1])}\nResults, log and plot: {folder}")
        return runs

    def _run_seed(self, seed: int, folder: Path) -> None:
        learner = factory.make_learner(self.settings, self.backbone, len(self.tasks), seed)
        pipeline = Pipeline(learner, seed, self.machine.device)
        with results.claimed(folder), logging_to(folder / "run.log"):
            with pipeline.clock("total"):
                outcome = self._learn_all(pipeline)
            outcome["seconds"] = {phase: round(seconds, 3) for phase, seconds in pipeline.clock.seconds.items()}
            pilot_lines.log_end(outcome["heads"], self.settings.print_forget)
            plot_curves(outcome, folder / "curves.png")
            results.write_results(folder, outcome)

    def _learn_all(self, pipeline: Pipeline) -> dict[str, Any]:
        settings, learner = self.settings, pipeline.learner
        config = self.config | {"seed": [pipeline.seed]}
        order = class_order(len(self.data.class_names), pipeline.seed, settings.shuffle)[: settings.max_classes]
        data = arrange(self.data, order, settings.train_per_class, settings.test_per_class)
        preprocessing = factory.make_preprocessing(learner)
        train, test = (Embedder(learner, Loader(part, preprocessing, self.machine)) for part in (data.train, data.test))

        for key, value in config.items():
            log.debug(f"{key}: {value}")
        log.debug(order.tolist())
        log.info(
            f"{settings.model_name} on {settings.dataset}: {len(order)} classes in {len(self.tasks)} tasks, "
            f"backbone {settings.backbone_type}, seed {pipeline.seed}, {self.machine.device}"
        )
        histories: dict[str, History] = defaultdict(History)
        for classes in progress(self.tasks, "tasks"):
            pipeline.learn(classes, train)
            ids = data.test.ids_of(range(classes.stop))
            ranked = rank(pipeline, test, ids)
            grouped = {name: histories[name].add(ranked[name], data.test.labels[ids], learner.tasks) for name in ranked}
            pilot_lines.log_task(histories, grouped)
            latest = ", ".join(f"{name} {figure(history.top1[-1])}" for name, history in histories.items())
            log.info(f"Accuracy on {classes.stop} classes: {latest}")

        limits = self._limits()
        return {
            "config": config,
            "digests": self.digests,
            "environment": self.machine.describe(),
            "data": {
                "class_names": data.class_names,
                "task_sizes": [len(classes) for classes in self.tasks],
                "train_images": len(data.train),
                "test_images": len(data.test),
            },
            "scaled_down": bool(limits),
            "notes": [f"Scaled down: {', '.join(limits)}"] * bool(limits) + learner.caveats(),
            "heads": {name: histories[name].summary() | head.facts() for name, head in pipeline.heads.items()},
        }

    def _limits(self) -> list[str]:
        """What makes this run smaller than a real one, a stand-in for a named data set included."""
        named, found = PILOT_SETS.get(self.settings.dataset), len(self.data.class_names)
        stand_in = [f"{found} classes in place of {named.classes}"] if named and found != named.classes else []
        return self.settings.scaled_down + stand_in


def rank(pipeline: Pipeline, images: Embedder, ids: np.ndarray) -> dict[str, np.ndarray]:
    """Each head's five best labels [ids, ≤ 5] for the given images, best first."""
    k = min(5, pipeline.learner.tasks[-1].stop)
    ranked = {name: np.empty((len(ids), k), dtype=int) for name in pipeline.heads}
    if len(ids):
        with pipeline.clock("embed test images"):
            features = images(ids, pipeline.learner.segments)
        for start in range(0, len(ids), SCORING_CHUNK):
            for name, scores in pipeline.scores(features[start : start + SCORING_CHUNK]).items():
                ranked[name][start : start + SCORING_CHUNK] = scores.topk(k).indices.cpu().numpy()
    return ranked
