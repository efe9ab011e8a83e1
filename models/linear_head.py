"""The keys of a method that trains a linear layer over all classes, which KAC can replace."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from hcsoinn.models.plan import TrainingSettings
from hcsoinn.utils.config.schema import Schema

if TYPE_CHECKING:
    from hcsoinn.convs.kac import KAC
    from hcsoinn.convs.linears import GrowingLinear


class KACSettings(Schema):
    grid_min: float = -2.0
    grid_max: float = 2.0
    num_grids: Annotated[int, Field(ge=2, le=256)] = 16
    spline_weight_init_scale: float = Field(default=0.1, exclude=True)  # inert

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if self.grid_min >= self.grid_max:
            raise ValueError("grid_min must be below grid_max")
        return self


class LinearHeadSettings(TrainingSettings):
    use_kac: bool = False
    kac_config: KACSettings = KACSettings()

    @property
    def own_head(self) -> str | None:
        """A KAC run exists to score KAC, so `eval_fc` does not switch it off."""
        return "KAC" if self.use_kac else super().own_head

    def make_head(self, width: int, std: float | None = None, zero_bias: bool = False) -> GrowingLinear | KAC:
        from hcsoinn.convs.kac import KAC  # here, as checking a config must not import torch
        from hcsoinn.convs.linears import GrowingLinear

        if self.use_kac:
            return KAC(width, **self.kac_config.model_dump(), std=std or 0.0)
        return GrowingLinear(width, std, zero_bias)
