"""An experiment: the loop over seeds and tasks."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from easydict import EasyDict

from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine import factory
from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.saved.model import Model
from hcsoinn.utils import distributed
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.data.names import PILOT_SETS
from hcsoinn.utils.data.sample_index import stored_bytes
from hcsoinn.utils.data.tasks import arrange, class_order, split_classes
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report import pilot_lines
from hcsoinn.utils.report.log import log, logging_to, progress
from hcsoinn.utils.report.metrics import History
from hcsoinn.utils.report.plots import plot_curves
from hcsoinn.utils.report.tables import closing_table, format_number
from hcsoinn.utils.storage import model_folder, run_folder
from hcsoinn.utils.storage.files import claimed

SCORING_CHUNK = 8192  # test images, so that the scores of many classes need little memory


class Experiment:
    """A config with its data. Whatever can be refused is refused before anything is written."""

    def __init__(
        self, settings: Settings, machine: Machine, data_root: Path, watch: type[Callback] | None = None
    ) -> None:
        self.settings, self.machine, self.watch = settings, machine, watch
        self.config = settings.model_dump(mode="json")
        self.data = load_dataset(settings.dataset, data_root)
        n_classes = len(self.data.class_names[: settings.max_classes])
        settings.check_classes(n_classes)
        self.tasks = split_classes(n_classes, settings.init_cls, settings.increment)
        self.digests = factory.digests(settings, self.data)

    @cached_property
    def backbone(self) -> Extractor:
        return factory.make_backbone(self.settings, self.machine)

    def run(self, output: Path | None = None, resume: bool = True) -> list[EasyDict]:
        """The results of each seed. A finished one is not run again, and a stopped one goes on if `resume`."""
        output = distributed.on_rank0(partial(self._checked_output, output, resume))
        runs = []
        for seed in self.settings.seed:
            folder = output / f"seed_{seed}"
            if distributed.on_rank0((folder / run_folder.FILE).exists):
                log.info(f"Seed {seed} has already finished.")
            else:
                self._run_seed(seed, folder, resume)
            runs.append(distributed.on_rank0(partial(run_folder.read_results, folder / run_folder.FILE)))
            log.info(f"\n{closing_table(runs[-1])}\nResults, log, plot and model: {folder}")
        return runs

    def _checked_output(self, output: Path | None, resume: bool) -> Path:
        if output is None:
            output = run_folder.default_output(self.config, self.digests)
            if resume and not output.exists():
                run_folder.check_none_stopped(output, self.config, self.digests)
        run_folder.check_output(output, self.config, self.digests)
        return output

    def _run_seed(self, seed: int, folder: Path, resume: bool) -> None:
        settings = self.settings.model_copy(update={"seed": [seed]})
        model = Model(folder / run_folder.MODEL, settings, self.backbone, self.machine, len(self.tasks))
        with ExitStack() as held:
            if saved := distributed.on_rank0(partial(self._take_over, folder, resume, held)):
                model.restore(saved)
            outcome = self._learn_all(model)
            outcome["seconds"] = {phase: round(value, 3) for phase, value in model.pipeline.clock.seconds.items()}
            pilot_lines.log_end(outcome["heads"], settings.print_forget)
            model.log_stored_images()
            distributed.on_rank0(partial(plot_curves, outcome, folder / "curves.png"))
            distributed.on_rank0(partial(run_folder.write_results, folder, outcome))

    def _take_over(self, folder: Path, resume: bool, held: ExitStack) -> model_folder.Saved | None:
        """Hold a run's folder and its log, and give the model of a run that stopped there."""
        model, saved = folder / run_folder.MODEL, None
        held.enter_context(claimed(folder))
        held.enter_context(claimed(model))
        if not model_folder.holds_model(model):
            model_folder.check_vacant(model)
        elif resume:
            run_folder.check_output(folder.parent, self.config, self.digests)  # again, now that nobody else writes
            saved = model_folder.read(model)
        else:
            raise UserError(f"{folder} holds a stopped run; add --resume to go on with it, or delete the folder")
        held.enter_context(logging_to(folder / "run.log"))
        return saved

    def _learn_all(self, model: Model) -> dict[str, Any]:
        """The tasks that the model has not learned yet. It is saved after each, with the results so far."""
        settings, pipeline, learner = self.settings, model.pipeline, model.pipeline.learner
        config = self.config | {"seed": [pipeline.seed]}
        order = class_order(len(self.data.class_names), pipeline.seed, settings.shuffle)[: settings.max_classes]
        data = arrange(self.data, order, settings.train_per_class, settings.test_per_class)
        train, test = model.embedder(data.train), model.embedder(data.test)

        for key, value in config.items():
            log.debug(f"{key}: {value}")
        log.debug(order.tolist())
        log.info(
            f"{settings.model_name} on {settings.dataset}: {len(order)} classes in {len(self.tasks)} tasks, "
            f"backbone {settings.backbone_type}, seed {pipeline.seed}, "
            f"{self.backbone.precision} on {self.machine.device}"
        )
        watcher = self.watch(pipeline) if self.watch else None
        histories: dict[str, History] = defaultdict(History)
        precisions = [self.backbone.precision]
        if model.manifest and (so_far := model.manifest.run):
            log.info(f"Resuming after task {len(learner.tasks)} of {len(self.tasks)}")
            histories |= {name: History(**history) for name, history in so_far["histories"].items()}
            pipeline.clock.seconds |= so_far["seconds"]
            precisions = list(dict.fromkeys(so_far["precisions"] + precisions))  # the hardware may have changed
        for classes in progress(self.tasks[len(learner.tasks) :], "tasks"):
            with pipeline.clock("total"):
                pipeline.learn(classes, train)
                ids = data.test.ids_of(range(classes.stop))
                ranked, labels = rank(pipeline, test, ids), data.test.labels[ids]
                grouped = {name: histories[name].add(ranked[name], labels, learner.tasks) for name in ranked}
            pilot_lines.log_task(histories, grouped)
            if watcher:
                watcher.after_task(train.loader, test)
            else:
                with pipeline.clock("total"), pipeline.clock("save"):
                    learned = data.train.take(data.train.ids_of(classes))
                    model.index.add(learned.fingerprints(), learned.labels)
                    model.classes = data.class_names[: classes.stop]
                    curves = {name: asdict(history) for name, history in histories.items()}
                    so_far = {"digests": self.digests, "histories": curves, "seconds": pipeline.clock.seconds}
                    distributed.on_rank0(partial(model.save, data.train, so_far | {"precisions": precisions}))
            latest = ", ".join(f"{name} {format_number(history.top1[-1])}" for name, history in histories.items())
            log.info(f"Accuracy on {classes.stop} classes: {latest}")

        limits, facts = self._limits(), head_facts(pipeline, train)
        return {
            "config": config,
            "digests": self.digests,
            "environment": self.machine.describe() | {"precision": ", then ".join(precisions)},
            "data": {
                "class_names": data.class_names,
                "task_sizes": [len(classes) for classes in self.tasks],
                "train_images": len(data.train),
                "test_images": len(data.test),
            },
            "scaled_down": bool(limits),
            "notes": [f"Scaled down: {', '.join(limits)}"] * bool(limits) + learner.caveats(),
            "heads": {name: histories[name].summary() | facts[name] for name in pipeline.heads},
            **({"findings": watcher.findings} if watcher else {}),
        }

    def _limits(self) -> list[str]:
        """What makes this run smaller than a real one, a stand-in for a named data set included."""
        named, found = PILOT_SETS.get(self.settings.dataset), len(self.data.class_names)
        stand_in = [f"{found} classes in place of {named.classes}"] if named and found != named.classes else []
        return self.settings.scaled_down + stand_in


def head_facts(pipeline: Pipeline, images: Embedder) -> dict[str, dict[str, Any]]:
    """What each head tells of itself, and the bytes of the training images that it needs."""
    sizes = stored_bytes(images.loader.split, list(pipeline.stored_images()), images.loader.preprocessing)
    return {
        name: head.facts() | {"stored_image_bytes": sum(sizes[id_] for id_ in head.needed_images())}
        for name, head in pipeline.heads.items()
    }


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
