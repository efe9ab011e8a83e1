"""The keys that iCaRL, DER, FOSTER and MEMO share."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.plan import Plan, TrainingSettings
from hcsoinn.models.recipes.limits import (
    MAX_IMAGES,
    BatchSize,
    Decay,
    Epochs,
    Milestones,
    PositiveEpochs,
)
from hcsoinn.models.recipes.schedule import StepSettings
from hcsoinn.utils.errors import UserError


class MemorySettings(Settings):
    fixed_memory: bool = False  # true: memory_per_class for each class. false: all classes share memory_size
    memory_size: Annotated[int, Field(ge=0, le=MAX_IMAGES)] = 2000
    memory_per_class: Annotated[int, Field(gt=0, le=MAX_IMAGES)] | None = 20

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        self.quota(1)
        return self

    def check_classes(self, n_classes: int) -> None:
        self.quota(n_classes)

    def quota(self, n_classes: int) -> int:
        """How many images a class may keep."""
        if self.fixed_memory:
            if self.memory_per_class is None:
                raise UserError("memory_per_class: fixed_memory needs a number here")
            return self.memory_per_class
        if self.memory_size < n_classes:
            raise UserError(f"memory_size: {self.memory_size} is less than one image a class; raise it")
        return self.memory_size // n_classes


class RehearsalSettings(MemorySettings, TrainingSettings):
    batch_size: BatchSize = 32
    init_lr: PositiveFloat = 1e-3
    init_weight_decay: NonNegativeFloat = 5e-4

    def first_plan(self, epochs: int) -> Plan:
        return replace(self.plan(epochs, self.init_lr), weight_decay=self.init_weight_decay)


class MilestoneSettings(RehearsalSettings, StepSettings):
    """The schedule of iCaRL, DER and MEMO. The `init_` keys are the first task's."""

    init_epoch: Epochs = 10
    init_milestones: Milestones = Field([60, 120, 170])

    epochs: Epochs = 20
    lrate: PositiveFloat = 1e-3
    milestones: Milestones = Field([80, 120, 150])
    lrate_decay: Decay = 0.1
    weight_decay: NonNegativeFloat = 2e-4

    scheduler: str = "steplr"
    t_max: PositiveEpochs | None = None  # cosine, after the first task: the epochs to its lowest rate, if not `epochs`

    def task_plan(self, task: int) -> Plan:
        if task == 0:
            return self.first_plan(self.init_epoch)
        later = self.model_copy(update={"init_milestones": self.milestones, "init_lr_decay": self.lrate_decay})
        plan = self.plan(self.epochs, self.lrate)
        epochs = len(plan.rates)
        return replace(plan, rates=[later.rate(self.lrate, epoch, self.t_max or epochs) for epoch in range(epochs)])
