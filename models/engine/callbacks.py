"""What happens around each task beside the learning itself: logging, saving, recording and analyses."""

from typing import Any

from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.report import pilot_lines
from hcsoinn.utils.report.log import log
from hcsoinn.utils.report.tables import format_number


class Callback:
    """It is made before the first task. What an analysis puts in `findings` goes into results.json."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.source = pipeline, pipeline.source
        self.findings: dict[str, Any] = {}

    def on_task_start(self, task: TaskData) -> None:
        """Nothing has trained on the task yet."""

    def on_task_end(self, task: TaskData) -> None:
        """The heads have been tested."""


class Logger(Callback):
    def on_task_end(self, task: TaskData) -> None:
        histories = self.pipeline.histories
        pilot_lines.log_task(histories, self.source.tasks)
        latest = ", ".join(f"{name} {format_number(history.top1[-1])}" for name, history in histories.items())
        log.info(f"Accuracy on {task.classes.stop} classes: {latest}")
