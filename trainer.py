"""An experiment: the loop over its seeds, and what each seed's run is made of."""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from easydict import EasyDict

from hcsoinn.convs.extractor import Extractor
from hcsoinn.models.engine import factory
from hcsoinn.models.engine.callbacks import Callback, Logger
from hcsoinn.models.engine.checkpoints import Checkpoints
from hcsoinn.models.engine.recorder import Recorder, plan_record
from hcsoinn.models.engine.registry import code_digests, make_settings
from hcsoinn.models.engine.rescore import rebuild_heads
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.saved.saver import Saver
from hcsoinn.models.saved.state import ModelState
from hcsoinn.models.training import Diverged
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.data.dataset import Dataset
from hcsoinn.utils.data.names import PILOT_SETS, is_feature_file
from hcsoinn.utils.data.sample_index import stored_bytes
from hcsoinn.utils.data.tasks import TaskData, arrange, class_incremental, class_order, split_classes
from hcsoinn.utils.distributed import on_rank0
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report import pilot_lines
from hcsoinn.utils.report.log import log
from hcsoinn.utils.report.metrics import History
from hcsoinn.utils.report.tables import closing_table
from hcsoinn.utils.storage import model_folder
from hcsoinn.utils.storage.files import claimed
from hcsoinn.utils.storage.identity import Description
from hcsoinn.utils.storage.outputs import Request
from hcsoinn.utils.storage.run_folder import RunFolder

LOGS = Path("logs")
WEAK_LINEAR_LAYER = (
    "FC is low because this short run gives its linear layer few steps, each among one task's classes alone; "
    "the other heads need no training."
)


class Experiment:
    """A config with its data. Whatever can be refused is refused before anything is written.

    An `analysis` looks into each run and may change its heads. Such a run keeps only its results.
    """

    def __init__(
        self, settings: Settings, machine: Machine, data_root: Path, analysis: type[Callback] | None = None
    ) -> None:
        self.settings, self.machine, self.analysis = settings, machine, analysis
        self.data = load_dataset(settings.dataset, data_root)
        n_classes = len(self.data.class_names[: settings.max_classes])
        settings.check_classes(n_classes)
        self.tasks = split_classes(n_classes, settings.init_cls, settings.increment)
        self.digests = factory.digests(settings, self.data) | code_digests(settings.model_dump())
        self._backbone: Extractor | None = None
        self.request = Request(self.describe(settings), cache(lambda version: self.describe(self._under(version))))

    def backbone(self, settings: Settings) -> Extractor:
        """The one that all seeds share. The first release took an image size that does not fit the patch."""
        if self._backbone is None:
            self._backbone = factory.make_backbone(settings, self.machine, crop=settings.defaults_version == 1)
            if is_feature_file(settings.dataset):
                self._backbone.width = self.data.train.items.shape[1]
        return self._backbone

    def describe(self, settings: Settings) -> Description:
        return Description(settings.model_dump(mode="json"), self.digests)

    def run(self, output: Path | None = None, resume: bool = True, force: bool = False) -> list[EasyDict]:
        """The results of each seed. A finished one runs again only with `force`; a stopped one goes on if `resume`."""
        output = output or on_rank0(partial(self.default_output, LOGS, resume, force))
        on_rank0(partial(self.request.check, output, self.settings.seed, force))
        runs = []
        for seed in self.settings.seed:
            folder = RunFolder(output / f"seed_{seed}")
            settings = self.settings if force else self._under(on_rank0(partial(_defaults_version, folder)))
            if kept := self.request.today.differences(self.describe(settings)):
                log.info(f"{output} keeps the defaults that it was made with, for {first_few(kept)}.")
            if not force and (stored := on_rank0(folder.description)) and stored.lacks_code_digest:
                self._adopt_code(folder)
            if not force and on_rank0(folder.is_finished):
                log.info(f"Seed {seed} has already finished; --force runs it again.")
            else:
                Run(self, settings.model_copy(update={"seed": [seed]}), folder).execute(resume, force)
            runs.append(folder.read())
            log.info(f"\n{closing_table(runs[-1])}")
            if _has_weak_linear_layer(runs[-1]):
                log.info(WEAK_LINEAR_LAYER)
            log.info(f"Results, log, plot and model: {folder.path}")
        return runs

    def default_output(self, root: Path, resume: bool = False, force: bool = False) -> Path:
        """The folder under `root` that holds this experiment already, or else a new one."""
        for output in self.request.outputs_of(root):
            # A run of earlier defaults is not the one that --force would make again, so it is left as it is.
            if not force or _defaults_version(RunFolder.all_in(output)[0]) == self.settings.defaults_version:
                return output
        if resume and (notice := self.request.stopped_neighbour(root)):
            log.info(notice)
        return self.request.default_output(root)

    def _adopt_code(self, folder: RunFolder) -> None:
        if code_digest := self.digests.get("model_name"):
            log.warning(f"{folder.path} kept no digest of your method. If you have edited it since, add --force.")
            folder.adopt_code(code_digest)

    def _under(self, version: int | None) -> Settings:
        """The settings that the config's keys give under an earlier version of the defaults."""
        given = self.settings.model_fields_set
        if version is None or version >= self.settings.defaults_version or "defaults_version" in given:
            return self.settings
        return make_settings(self.settings.model_dump(mode="json", include=given) | {"defaults_version": version})[0]


def _has_weak_linear_layer(results: EasyDict) -> bool:
    """Whether a scaled-down run's FC is so far behind that it would be taken for a fault."""
    last = {name: head.last or 0 for name, head in results.heads.items()}
    is_linear = "use_kac" in results.config and "FC" in last
    return is_linear and results.scaled_down and last["FC"] < 0.75 * max(last.values())


def _defaults_version(folder: RunFolder) -> int | None:
    """That of a seed's own run, or else that of the seeds beside it."""
    found = (each.description() for each in (folder, *RunFolder.all_in(folder.path.parent)))
    return next((description.defaults_version for description in found if description), None)


class Run:
    """One seed of an experiment."""

    def __init__(self, experiment: Experiment, settings: Settings, folder: RunFolder) -> None:
        self.experiment, self.settings, self.folder = experiment, settings, folder
        self.order = class_order(len(experiment.data.class_names), settings.seed[0], settings.shuffle)
        self.order = self.order[: settings.max_classes]
        self.data: Dataset = arrange(experiment.data, self.order, settings.train_per_class, settings.test_per_class)
        self.tasks: list[TaskData] = class_incremental(self.data, experiment.tasks)
        backbone = experiment.backbone(settings)
        self.model = ModelState(folder.model, settings, backbone, experiment.machine, len(self.tasks))
        self.pipeline, self.source = self.model.pipeline, self.model.pipeline.source
        self.source.train, self.source.test = map(self.model.embedder, (self.data.train, self.data.test))
        self.precisions = [backbone.precision]

    def execute(self, resume: bool, force: bool) -> None:
        folder, experiment = self.folder, self.experiment
        with folder.held(), ExitStack() as stack:
            # Again, now that nobody else writes.
            on_rank0(partial(experiment.request.check, folder.path.parent, self.settings.seed, force))
            if force:
                folder.make_way()
            if on_rank0(folder.is_finished):
                return
            if not resume and on_rank0(folder.description):
                raise UserError(f"{folder.path} holds a stopped run; add --resume to go on, or --force to start anew")
            on_rank0(lambda: stack.enter_context(claimed(folder.model)))
            saved = on_rank0(self._saved_model)
            with folder.logging():
                self._log_start()
                if saved:
                    self._restore(saved)
                folder.finish(self._learn())

    def _saved_model(self) -> model_folder.Saved | None:
        if model_folder.holds_model(self.folder.model):
            return model_folder.read(self.folder.model)
        model_folder.check_vacant(self.folder.model)
        return None

    def _log_start(self) -> None:
        settings = self.settings
        for key, value in settings.model_dump(mode="json").items():
            log.debug(f"{key}: {value}")
        log.debug(self.order.tolist())
        log.info(
            f"{settings.model_name} on {settings.dataset}: {len(self.order)} classes in {len(self.tasks)} tasks, "
            f"backbone {settings.backbone_type}, seed {settings.seed[0]}, "
            f"{self.precisions[0]} on {self.experiment.machine.device}"
        )

    def _restore(self, saved: model_folder.Saved) -> None:
        pipeline, so_far = self.pipeline, saved.manifest.run or {}
        if so_far["digests"].get("heads") != self.experiment.digests.get("heads"):
            for head in pipeline.heads.values():
                head.has_state = False  # what was saved is not that of today's code, so the record rebuilds it
        self.model.restore(saved)
        log.info(f"Resuming after task {len(self.source.tasks)} of {len(self.tasks)}")
        pipeline.histories |= {name: History(**history) for name, history in so_far["histories"].items()}
        if names := [name for name, head in pipeline.heads.items() if not head.has_state]:
            rebuild_heads(pipeline, names, self.settings, self.folder)
        pipeline.clock.seconds |= so_far["seconds"]
        self.precisions = list(dict.fromkeys(so_far["precisions"] + self.precisions))  # the hardware may have changed

    def _learn(self) -> dict[str, Any]:
        """Go through the tasks that are left, and give the results."""
        experiment, folder, pipeline = self.experiment, self.folder, self.pipeline
        callbacks: list[Callback] = [Logger(pipeline)]
        if experiment.analysis:
            callbacks.append(experiment.analysis(pipeline))
        else:
            folder.start(experiment.describe(self.settings))
            self.source.checkpoints = partial(Checkpoints, folder.checkpoints)
            if recorded := self._recorded():
                callbacks.append(Recorder(pipeline, folder.record, self.tasks, every_image=recorded == "all"))
            facts = {"digests": experiment.digests, "precisions": self.precisions}
            callbacks.append(Saver(self.model, folder, self.data, facts))  # last, as a run resumes from its save
        try:
            pipeline.run(self.tasks, callbacks)
        except Diverged:
            folder.drop_checkpoints()  # they would only lead there again
            raise
        image_bytes = stored_bytes(self.data.train, list(pipeline.stored_images()), self.model.preprocessing)
        if self.source.recorder:
            self.source.recorder.finish(image_bytes)
        results = self._results(pipeline.summary(image_bytes))
        pilot_lines.log_end(results["heads"], self.settings.print_forget)
        self.model.log_stored_images()
        return results | ({"findings": callbacks[-1].findings} if experiment.analysis else {})

    def _recorded(self) -> bool | str:
        """What the record will hold. Past the first task, it is too late to begin one."""
        choice = self.settings.record
        if choice and self.source.tasks:
            return on_rank0(self.folder.recorded)
        if choice and plan_record(choice, self.pipeline, self.tasks, self.folder.path):
            return "all" if choice == "all" else True
        self.folder.drop_record()
        return False

    def _results(self, heads: dict[str, Any]) -> dict[str, Any]:
        limits = self._limits()
        notes = [f"Scaled down: {', '.join(limits)}"] if limits else []
        return {
            **self.experiment.describe(self.settings)._asdict(),
            "environment": self.experiment.machine.describe() | {"precision": ", then ".join(self.precisions)},
            "data": {
                "class_names": self.data.class_names,
                "task_sizes": [len(task.classes) for task in self.tasks],
                "train_images": len(self.data.train),
                "test_images": len(self.data.test),
            },
            "scaled_down": bool(limits),
            "notes": notes + self.source.learner.caveats(),
            "heads": heads,
            "seconds": self.pipeline.seconds(),
        }

    def _limits(self) -> list[str]:
        """What makes this run smaller than a real one, a stand-in for a named data set included."""
        named, found = PILOT_SETS.get(self.settings.dataset), len(self.experiment.data.class_names)
        if named and found != named.classes:
            return [*self.settings.scaled_down, f"{found} classes in place of {named.classes}"]
        return self.settings.scaled_down
