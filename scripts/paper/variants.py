"""Heads with other settings than their run's, so that an ablation or a sweep costs one training run."""

from typing import Any, cast

from hcsoinn.models.base import Learner
from hcsoinn.models.heads.plugin import AlignedHead, NodeCache, TopologyHead, make_classifier


class _Resettled:
    """A learner as a head sees it, but for its settings."""

    def __init__(self, learner: Learner, changes: dict[str, Any]) -> None:
        self._learner = learner
        self.settings = learner.settings.model_copy(update=changes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)


def resettled(learner: Learner, **changes: Any) -> Learner:
    return cast(Learner, _Resettled(learner, changes))


class Variants:
    """Makes HC-SOINN heads. Those that differ only in α, λ or STAR build their nodes once between them."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.builders: dict[str, NodeCache] = {}

    def __call__(self, star: bool = False, **changes: Any) -> TopologyHead:
        learner = resettled(self.learner, **changes)
        shape = str(make_classifier(learner.settings).get_params() | {"alpha": None})
        builder = self.builders.setdefault(shape, NodeCache(learner.settings))
        return (AlignedHead if star else TopologyHead)(learner, builder)
