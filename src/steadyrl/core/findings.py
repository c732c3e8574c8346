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


Notify = Callable[[Finding], None]
