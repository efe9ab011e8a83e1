"""The keys of a method that trains, and the plan that they give the training loop."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, NonNegativeFloat, PositiveFloat, ValidationInfo, field_validator

from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.recipes.limits import (
    BatchSize,
)

Optimizer = Literal["sgd", "adam", "adamw"]
# For a method whose published code builds AdamW when its config says "adam".
AdamAsAdamW = Annotated[Optimizer, AfterValidator(lambda name: "adamw" if name == "adam" else name)]


@dataclass(frozen=True)
class Plan:
    """One phase of training, with an optimiser of its own."""

    rates: list[float]  # the learning rate of each epoch
    batch_size: int
    optimizer: str
    weight_decay: float
    drop_last: bool = False  # a short last batch, unless it is the only one


class TrainingSettings(Settings):
    """The keys of a method that trains. The key for its epochs is the method's own."""

    batch_size: BatchSize = 48
    init_lr: PositiveFloat = 0.01
    min_lr: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 5e-4
    optimizer: Optimizer = "sgd"
    scheduler: str = "cosine"

    schedulers: ClassVar[tuple[str, ...]] = ("cosine", "constant")

    @field_validator("scheduler")
    @classmethod
    def _known_scheduler(cls, name: str) -> str:
        if name not in cls.schedulers:
            raise ValueError(f"expected one of {', '.join(cls.schedulers)}, got {name!r}")
        return name

    @field_validator("min_lr", "weight_decay", mode="before")
    @classmethod
    def _null_as_in_pilot(cls, value: object, field: ValidationInfo) -> object:
        return value if value is not None else 1e-8 if field.field_name == "min_lr" else 5e-4

    def plan(self, epochs: int, lr: float) -> Plan:
        epochs = min(epochs, self.max_epochs or epochs)
        rates = [self.rate(lr, epoch, epochs) for epoch in range(epochs)]
        return Plan(rates, self.batch_size, self.optimizer, self.weight_decay)

    def rate(self, lr: float, epoch: int, epochs: int) -> float:
        if self.scheduler == "constant":
            return lr
        return self.min_lr + (lr - self.min_lr) * (1 + math.cos(math.pi * epoch / epochs)) / 2
