"""A row of data with the place that it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.findings import Finding

MAX_ROW_CHARACTERS = 64_000_000
MAX_ROW_DEPTH = 64


@dataclass(frozen=True)
class Row:
    place: str
    values: Mapping[str, Any]
    folder: Path | None = None  # where its relative paths start, if not beside the data source
    is_padded: bool = False  # it came through Arrow, whose dicts also hold the keys of other rows
    doubts: tuple[Finding, ...] = ()


def folded(column: str) -> str:
    """The spelling under which columns are matched, so that `Ground Truth` serves for `ground_truth`."""
    return "_".join(column.lower().replace("-", " ").split())
