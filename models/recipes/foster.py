"""The keys of FOSTER."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from hcsoinn.models.recipes.limits import (
    Epochs,
)
from hcsoinn.models.recipes.rehearsal import RehearsalSettings

Beta = Annotated[float, Field(ge=0, lt=1)]


class Settings(RehearsalSettings):
    fixed_memory: bool = True
    init_epochs: Epochs = 20
    boosting_epochs: Epochs = 20
    compression_epochs: Epochs = 20
    lr: PositiveFloat = 1e-3
    T: PositiveFloat = 2.0
    beta1: Beta = 0.96  # of the class weights in boosting
    beta2: Beta = 0.97  # and in compression
    lambda_okd: NonNegativeFloat = 1.0
    oofc: Literal["ft", "az"] = "ft"  # the new classes' weights on the old feature: fine-tuned, or all zero
    is_teacher_wa: bool = False  # weight alignment after boosting
    is_student_wa: bool = False  # and after compression
    wa_value: PositiveFloat = 1.0

    inert: ClassVar = {"num_workers"}
