"""How an analysis looks into a run."""

from typing import Any

from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.utils.data.loader import Loader


class Callback:
    """Made before the first task, when it may add to `pipeline.heads`. Its `findings` go into results.json.

    Neither it nor its heads could be rebuilt from the config, so a watched run saves no model, and cannot be resumed.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.learner = pipeline.learner
        self.findings: dict[str, Any] = {}

    def after_task(self, train: Loader, test: Embedder) -> None:
        """The heads have been scored. Training images come bare, so what is read here never enters their cache."""
