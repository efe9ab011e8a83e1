"""The keys of a method that may train its first task and its later ones differently, as EASE and CL-LoRA do."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hcsoinn.models.training import Plan, TrainingSettings


class ScheduleSettings(TrainingSettings):
    init_epochs: NonNegativeInt = 20
    # For the tasks after the first, but only where init_cls differs from increment. 0 means the `init_` value.
    later_epochs: NonNegativeInt = 0
    later_lr: NonNegativeFloat = 0.0

    scheduler: Literal["cosine", "constant", "steplr"] = "cosine"  # type: ignore[assignment]
    init_milestones: list[PositiveInt] | None = None  # steplr, in every task: the epochs after which the rate drops
    init_lr_decay: PositiveFloat = 0.1

    @model_validator(mode="after")
    def _check_milestones(self) -> Self:
        if self.scheduler == "steplr" and self.init_milestones is None:
            raise ValueError("scheduler: steplr needs init_milestones")
        return self

    @classmethod
    def parse(cls, keys: Mapping[str, Any]) -> tuple[Self, list[str]]:
        settings, ignored = super().parse(keys)
        if settings.init_cls == settings.increment:
            ignored += [
                f"{key} (as init_cls equals increment)" for key in ("later_epochs", "later_lr") if keys.get(key)
            ]
        return settings, ignored

    def task_plan(self, task: int) -> Plan:
        if task == 0 or self.init_cls == self.increment:
            return self.plan(self.init_epochs, self.init_lr)
        return self.plan(self.later_epochs or self.init_epochs, self.later_lr or self.init_lr)

    def rate(self, lr: float, epoch: int, epochs: int) -> float:
        if self.scheduler == "steplr":
            return lr * self.init_lr_decay ** sum(milestone <= epoch for milestone in self.init_milestones or ())
        return super().rate(lr, epoch, epochs)
