"""Saves a run's model after each task, with the results so far, so that a stopped run can go on from there."""

from dataclasses import asdict
from functools import partial
from typing import Any

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.saved.model import Model
from hcsoinn.utils import distributed
from hcsoinn.utils.data.dataset import Dataset
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.storage.run_folder import RunFolder


class Saver(Callback):
    def __init__(self, model: Model, folder: RunFolder, data: Dataset, facts: dict[str, Any]) -> None:
        """`facts` are saved with the results so far."""
        super().__init__(model.pipeline)
        self.model, self.folder, self.data, self.facts = model, folder, data, facts

    def on_task_end(self, task: TaskData) -> None:
        model, pipeline = self.model, self.pipeline
        with pipeline.clock("save"):
            learned = self.data.train.take(task.train_ids)
            model.index.add(learned.fingerprints(), learned.labels)
            model.classes = self.data.class_names[: task.classes.stop]
            histories = {name: asdict(history) for name, history in pipeline.histories.items()}
            so_far = self.facts | {"histories": histories, "seconds": pipeline.clock.seconds}
            distributed.on_rank0(partial(model._save, self.data.train, so_far))
            self.folder.drop_checkpoints()
