"""The building blocks of a recipe: frozen sections and strictly typed values."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _number(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take true for 1
        raise ValueError("should be a number")
    return value


def _size(value: Any, _: Any) -> Any:
    """One message for `auto` or a count, in place of one per alternative."""
    text = str(value).strip().lower()
    if text == "auto":
        return text
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError("should be auto or a whole number of sequences, 1 or more")
    return int(text)


def spelled(aliases: dict[str, str] | None = None) -> BeforeValidator:
    """Accept a choice in any letter case, and under its other common names."""
    known = aliases or {}
    return BeforeValidator(lambda value: known.get(value.lower(), value.lower()) if isinstance(value, str) else value)


_NUMBER = BeforeValidator(_number)

Count = Annotated[int, Field(ge=1), _NUMBER]
Whole = Annotated[int, Field(ge=0), _NUMBER]
Real = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1), _NUMBER]
Text = Annotated[str, Field(min_length=1)]
SIZE = WrapValidator(_size)
