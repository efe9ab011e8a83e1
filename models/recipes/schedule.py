"""The keys of methods that may train their first task and their later ones differently."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, model_validator

from hcsoinn.models.plan import Plan, TrainingSettings
from hcsoinn.models.recipes.limits import (
    Decay,
    Epochs,
    Milestones,
)


class StepSettings(TrainingSettings):
    """Adds the scheduler `steplr`, which multiplies the rate by a decay after each milestone epoch."""

    init_milestones: Milestones | None = None
    init_lr_decay: Decay = 0.1

    schedulers: ClassVar = (*TrainingSettings.schedulers, "steplr")

    @model_validator(mode="after")
    def _check_milestones(self) -> Self:
        if self.scheduler == "steplr" and self.init_milestones is None:
            raise ValueError("scheduler: steplr needs init_milestones")
        return self

    def rate(self, lr: float, epoch: int, epochs: int) -> float:
        if self.scheduler == "steplr":
            return lr * self.init_lr_decay ** sum(milestone <= epoch for milestone in self.init_milestones or ())
        return super().rate(lr, epoch, epochs)


class ScheduleSettings(StepSettings):
    """The schedule of EASE and CL-LoRA. `init_milestones` and `init_lr_decay` serve every task."""

    init_epochs: Epochs = 20
    # For the tasks after the first, but only where init_cls differs from increment. 0 means the `init_` value.
    later_epochs: Epochs = 0
    later_lr: NonNegativeFloat = 0.0

    @classmethod
    def parse(cls, keys: Mapping[str, Any]) -> tuple[Self, list[str]]:
        settings, ignored = super().parse(keys)
        if settings.init_cls == settings.increment:
            ignored += [
                f"{key} (as init_cls equals increment)" for key in ("later_epochs", "later_lr") if keys.get(key)
            ]
        return settings, ignored

    def task_plan(self, task: int) -> Plan:
        epochs, lr = self.init_epochs, self.init_lr
        if task > 0 and self.init_cls != self.increment:
            epochs, lr = self.later_epochs or epochs, self.later_lr or lr
        return self.plan(epochs, lr)
