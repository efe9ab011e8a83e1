"""Saves a run's model after each task, with the results so far, so that a stopped run can go on from there."""

from dataclasses import asdict
from functools import partial
from typing import Any, cast

import numpy as np

from hcsoinn.models.engine.callbacks import Callback
from hcsoinn.models.saved.state import ModelState, RunEmbedder
from hcsoinn.utils import distributed
from hcsoinn.utils.data.dataset import Dataset
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.storage.run_folder import RunFolder
from hcsoinn.utils.storage.state import as_array


class Saver(Callback):
    def __init__(self, model: ModelState, folder: RunFolder, data: Dataset, facts: dict[str, Any]) -> None:
        """`facts` are saved with the results so far."""
        super().__init__(model.pipeline)
        self.model, self.folder, self.data, self.facts = model, folder, data, facts

    def on_task_end(self, task: TaskData) -> None:
        model, pipeline = self.model, self.pipeline
        with pipeline.clock("save"):
            learned = self.data.train.take(task.train_ids)
            model.index.add(learned.fingerprints(), learned.labels, learned.items)
            model.names = list(self.data.class_names[: task.classes.stop])
            histories = {name: asdict(history) for name, history in pipeline.histories.items()}
            so_far = self.facts | {"histories": histories, "seconds": pipeline.clock.seconds}
            distributed.on_rank0(partial(self._save, task.train_ids, so_far))
            self.folder.drop_checkpoints()

    def _save(self, ids: np.ndarray, so_far: dict[str, Any]) -> None:
        model = self.model
        model.drop_stale_embeddings()
        if model.preprocessing:  # the model of a feature file would only repeat that file
            features = cast(RunEmbedder, model.pipeline.source.train).take_over(ids)
            if features is not None:
                model.embeddings.add(ids, as_array(features.float()))
        model.save(self.data.train, so_far)
