"""The one shape in which steadyrl says that something deserves attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    fix: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Refusal:
    """Why a recipe cannot be run."""

    rule: str
    key: str
    message: str
    fix: str | None = None  # None where the message has it


Notify = Callable[[Finding], None]
