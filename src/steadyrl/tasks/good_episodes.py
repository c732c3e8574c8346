"""Writes the best episodes that a run has logged as demonstrations for a warm start."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.files import to_json, write_atomically
from steadyrl.core.recipe_file import load_recipe
from steadyrl.core.run_folder import RunFolder
from steadyrl.tasks.demonstrations import AS_SHOWN

_FLAWLESS_OUTCOME = "finished"


@dataclass(frozen=True)
class ExportedDemonstrations:
    path: Path
    rows: int
    tasks: int
    logged_episodes: int
    left_out: Mapping[str, int]  # episodes, by the reason


def export_demonstrations(
    run: str | os.PathLike[str], output: str | os.PathLike[str], *, min_reward: float | None = None, per_task: int = 4
) -> ExportedDemonstrations:
    """Write a run's training episodes with at least `min_reward`, or with full marks, as JSON Lines.

    Each task gives its `per_task` best distinct episodes. Held-out episodes are never written.
    """
    folder, path = RunFolder(Path(run).expanduser().absolute()), Path(output).expanduser()
    if not folder.holds_a_run:
        raise InputError(f"{folder.path} holds no steadyrl run. Give a run's folder.")
    if path.exists():
        raise InputError(f"{path} already exists. Remove it, or choose another name.")
    if per_task < 1:
        raise InputError(f"per_task is {per_task}. Set it to 1 or more.")
    recipe = load_recipe(folder.path / "recipe.yaml")
    by_task: dict[int, dict[str, tuple[float, int]]] = defaultdict(dict)  # the lines of each, with its reward and step
    left_out: Counter[str] = Counter()
    logged, highest = 0, -math.inf
    for record in _logged_episodes(folder):
        logged += 1
        highest = highest if record["reward"] is None else max(highest, record["reward"])
        least = recipe.full_marks_given(record["rewards"]) if min_reward is None else min_reward
        flaw = _flaw(record, least, folder)
        if flaw:
            left_out[flaw] += 1
            continue
        best = by_task[record["task"]]
        best["".join(_lines(record, folder))] = (record["reward"], record["step"])
        if len(best) > per_task:
            del best[min(best, key=best.__getitem__)]
    text = "".join(lines for task in sorted(by_task) for lines in by_task[task])
    if not text:
        reasons = "".join(f"\n  {count:,} {reason}" for reason, count in left_out.most_common())
        reasons += f"\nThe highest reward is {highest:.6g}." if math.isfinite(highest) else ""
        raise InputError(f"None of the {logged:,} episodes that {folder.path} has logged can be used.{reasons}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    return ExportedDemonstrations(path, text.count("\n"), len(by_task), logged, dict(left_out.most_common()))


def _logged_episodes(folder: RunFolder) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.path.glob("episodes/step-*.jsonl")):
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    if line.endswith(b"\n"):  # or a run is still writing it
                        yield json.loads(line)
                except ValueError:
                    raise InputError(f"{path}:{number} is damaged. Remove that line.") from None


def _flaw(record: Mapping[str, Any], least_reward: float, folder: RunFolder) -> str | None:
    exchanges = record.get("play", {}).get("exchanges", ())
    images = (name for conversation in record.get("conversations", ()) for name in conversation["images"])
    messages = [message for one in record.get("conversations", ()) for message in one["completion"]]
    replies = [message for message in messages if message["role"] == "assistant"]
    if record["reward"] is None:
        return "without a reward"
    if record["reward"] < least_reward:
        return f"with a reward below {least_reward:.6g}; --min-reward lowers that"
    if record["outcome"] != _FLAWLESS_OUTCOME or any(exchange["action"] is None for exchange in exchanges):
        return "that were cut short, or had a reply that could not be read"
    if any(
        not (one["content"].strip() or "tool_calls" in one) or one["content"].count("</think>") > 1 for one in replies
    ):
        return "with a reply that is empty, or ends its thinking twice"
    if any(turn.get("is_masked") for turn in record["turns"]):
        return "that showed a secret"
    if not record.get("conversations"):
        return "that an earlier version logged without their messages"
    if not all((folder.path / "episodes" / name).is_file() for name in images):
        return "whose images are gone; run.image_groups_per_step keeps more"
    return None


def _lines(record: Mapping[str, Any], folder: RunFolder) -> Iterator[str]:
    for conversation in record["conversations"]:
        images = [str(folder.path / "episodes" / name) for name in conversation["images"]]
        row = {key: value for key, value in (conversation | {"images": images}).items() if value}
        yield to_json(row | {AS_SHOWN: True}) + "\n"
