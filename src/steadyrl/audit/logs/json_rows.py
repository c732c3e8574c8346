"""Rows of metrics in JSON: a line each, flat or nested, or the `log_history` of a trainer_state.json."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from steadyrl.audit.logs.names import meaning_of
from steadyrl.audit.logs.recorder import Recorder

# A tracker counts its own calls in `_step`, so the trainer's number goes first.
STEP_KEYS = (
    "train/global_step",
    "global_step",
    "training/global_step",
    "trainer/global_step",
    "step",
    "current_steps",
    "_step",
)
MAX_DEPTH = 8
MAX_ROW_CHARACTERS = 10_000_000
_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_DECODE = json.JSONDecoder().raw_decode


def numbers(row: Mapping[str, Any], prefix: str = "", depth: int = 0) -> list[tuple[str, float]]:
    found = []
    for key, value in row.items():
        if (kind := type(value)) is float:
            found.append((prefix + key, value))
        elif kind is dict and depth < MAX_DEPTH:
            found += numbers(value, "" if key in ("data", "metrics") else f"{prefix}{key}/", depth + 1)
        elif kind is int or (kind is str and len(value) < 30):
            with suppress(ValueError, OverflowError):
                found.append((prefix + key, float(value)))
    return found


def add_row(row: Any, recorder: Recorder) -> bool:
    """False if it has no step."""
    for key in STEP_KEYS if type(row) is dict else ():
        if key in row:
            with suppress(TypeError, ValueError, OverflowError):
                step = int(row[key])
                if row.get("nonfinite_updates") and not row.get("updates"):  # steadyrl skipped them all
                    row["grad_norm"] = float("nan")
                recorder.add(step, numbers(row))
                return True
    return False


def is_a_list_of_rows(head: str) -> bool:
    return bool(re.match(r"\s*\[\s*\{", head) or (head.lstrip().startswith("{") and _HISTORY.search(head)))


def read_list(texts: Iterator[str], recorder: Recorder) -> None:
    """One row at a time, since the whole would take several times the file's size in memory."""
    text = next(texts)
    at = found.end() if (found := _HISTORY.search(text)) else text.index("[") + 1
    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        if text[at : at + 1] == "]":
            return
        try:
            row, at = _DECODE(text, at)
            add_row(row, recorder)
        except (ValueError, RecursionError):
            if len(text) - at > MAX_ROW_CHARACTERS or (more := next(texts, None)) is None:
                recorder.remark("cut-off", "The file is cut off or damaged, so only the rows before that are read.")
                return
            text, at = text[at:] + more, 0


def is_by_metric(head: str) -> bool:
    return bool(re.match(r'\s*\{\s*"[^"]+"\s*:\s*\{\s*"\d+"\s*:', head))


def read_by_metric(texts: Iterator[str], recorder: Recorder) -> None:
    """`{metric: {step: value}}`, as NeMo-RL dumps its TensorBoard files."""
    rest, key, points = "", "", list[tuple[int, float]]()

    def flush() -> None:
        for step, value in sorted(points):
            recorder.add(step, ((key, value),))
        points.clear()

    for text in texts:
        text, end = rest[-1000:] + text, 0
        for match in re.finditer(r'"([^"]{1,300})"\s*:\s*(?:\{|([-+.\w]+)(?=[\s,}]))', text):
            end = match.end()
            if match[2] is None:
                flush()
                key = match[1]
            elif meaning_of(key):
                with suppress(ValueError):
                    points.append((int(match[1]), float(match[2])))
        rest = text[end:]
    flush()
