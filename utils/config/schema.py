"""Typed settings that also take PILOT's files, with their dead keys and old spellings."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hcsoinn.utils.config.files import check_depth
from hcsoinn.utils.errors import UserError, one_line, suggest

Fraction = Annotated[float, Field(ge=0, le=1)]


class Schema(BaseModel):
    """Settings that refuse an unknown key or a wrong value in one line. The three tables add up over subclasses."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, validate_default=True, protected_namespaces=()
    )

    inert: ClassVar[set[str]] = set()  # keys that the published code never uses: any value is ignored
    fixed: ClassVar[dict[str, tuple[Any, str]]] = {}  # key: (the only value taken, the feature that others ask for)
    renamed: ClassVar[dict[str, str]] = {}  # other spelling: key

    @classmethod
    def parse(cls, keys: Mapping[str, Any]) -> tuple[Self, list[str]]:
        """The settings, and the keys that were given but have no effect."""
        ancestors = [base for base in reversed(cls.__mro__) if issubclass(base, Schema)]
        inert = {key for base in ancestors for key in base.inert}
        fixed = {key: rule for base in ancestors for key, rule in base.fixed.items()}
        renamed = {old: new for base in ancestors for old, new in base.renamed.items()}

        values: dict[str, Any] = {}
        ignored = []
        for given, value in keys.items():
            check_depth(value, given)
            key = renamed.get(given, given)
            if key in cls.model_fields:
                if key in values and values[key] != value:
                    raise UserError(f"{key}: given under two spellings, with different values")
                values[key] = value
            elif key in fixed and value != fixed[key][0]:
                only, feature = fixed[key]
                raise UserError(f"{given}: must be {json.dumps(only)}, as hcsoinn lacks {feature}")
            elif key in fixed or key in inert:
                ignored.append(given)
            else:
                raise UserError(f"unknown key {one_line(given, 80)!r}{suggest(given, cls.model_fields)}")
        try:
            return cls.model_validate(values), ignored
        except ValidationError as error:
            raise UserError(_describe(error)) from None


def _describe(error: ValidationError) -> str:
    fault = error.errors()[0]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    if fault["type"] == "value_error":  # one of our own checks, which words its own message
        cause = str(fault["ctx"]["error"])
    else:
        cause = f"{fault['msg'][0].lower()}{fault['msg'][1:]}, got {json.dumps(fault['input'], default=str)[:80]}"
    return f"{key}: {cause}" if key else cause
