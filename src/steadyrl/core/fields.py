"""The building blocks of a recipe: frozen sections and strictly typed values."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, WrapValidator

from steadyrl.core.text import names_a_secret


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
        raise ValueError("should be auto or a whole number, 1 or more")
    return int(text)


def spelled(aliases: dict[str, str] | None = None) -> BeforeValidator:
    """Accept a choice in any letter case, and under its other common names."""
    known = aliases or {}
    return BeforeValidator(lambda value: known.get(value.lower(), value.lower()) if isinstance(value, str) else value)


def short_for(key: str) -> BeforeValidator:
    """Let `section: value` stand for `section: {key: value}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as one mapping from dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _no_secrets(args: dict[str, Any]) -> dict[str, Any]:
    if key := next((key for key in flatten(args) if names_a_secret(key.rpartition(".")[2])), None):
        raise ValueError(
            f"args.{key} looks like a secret, and the recipe is saved with the run. "
            "Read it from an environment variable inside your code. The built-in judge reads JUDGE_API_KEY"
        )
    return args


_NUMBER = BeforeValidator(_number)

MAX_COUNT = 10**18  # far beyond any use, and within what floats and tensors hold
Count = Annotated[int, Field(ge=1, le=MAX_COUNT), _NUMBER]
Whole = Annotated[int, Field(ge=0), _NUMBER]
Real = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1), _NUMBER]
Text = Annotated[str, Field(min_length=1)]
SIZE = WrapValidator(_size)
Seconds = Annotated[Positive, Field(le=1e6)]
Args = Annotated[dict[str, JsonValue], AfterValidator(_no_secrets)]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
SWITCH = BeforeValidator(lambda value: ({} if value else None) if isinstance(value, bool) else value)
