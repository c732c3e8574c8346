"""Whether the warm start of one of steadyrl's own runs went wrong."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from steadyrl.audit.logs.detectors.curves import brief
from steadyrl.audit.logs.run import Symptom
from steadyrl.core.text import counted

_NOTABLE_RISE_NATS = 1.0  # more than the rows of one file differ by


def examine_warm_start(lines: Iterable[Mapping[str, Any]]) -> Symptom | None:
    """A note on how it went, or a warning if its loss has risen."""
    losses = [line["loss"] for line in lines if line["loss"] is not None]
    if not losses:
        return None
    window = max(1, len(losses) // 5)
    first, last = statistics.median(losses[:window]), statistics.median(losses[-window:])
    message = f"In the warm start's {counted(len(losses), 'step')}, the loss went from {brief(first)} to {brief(last)}."
    if last > max(1.5 * first, first + _NOTABLE_RISE_NATS):
        return Symptom("warm-start-diverged", "warning", message, "Lower warm_start.lr, and start again.")
    return Symptom("warm-start", "note", message)
