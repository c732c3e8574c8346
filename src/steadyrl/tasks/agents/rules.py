"""What a task's own columns say about its episodes: the turn limit, the seed and the milestones."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from steadyrl.core.agent import MAX_TURNS
from steadyrl.core.text import excerpt

# Shared by the milestones that name no reward: below 1, so that no partial progress ties with a success.
DEFAULT_MILESTONE_TOTAL = 0.5


@dataclass(frozen=True)
class Milestone:
    name: str
    reward: float
    pattern: re.Pattern[str] | None  # reached when an observation's text holds it
    unread_keys: tuple[str, ...]  # such as a check that only the environment could make


@dataclass(frozen=True)
class TaskRules:
    max_turns: int | None
    seed: int | None
    milestones: tuple[Milestone, ...]


def read_rules(columns: Mapping[str, Any]) -> TaskRules:
    """A ValueError names the column at fault."""
    max_turns = _whole(columns, "max_turns", 1, MAX_TURNS) or _whole(columns, "max_steps", 1, MAX_TURNS)
    return TaskRules(max_turns, _whole(columns, "seed", 0, 2**63), _milestones(columns.get("milestones")))


def _whole(columns: Mapping[str, Any], name: str, lowest: int, highest: int) -> int | None:
    if (text := str(value := columns.get(name)).strip().removesuffix(".0")) in ("None", "nan", ""):
        return None
    if not (text.isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
        raise ValueError(f"{name} is {excerpt(value)}, but should be a whole number from {lowest} to {highest:,}.")
    return int(text)


def _milestones(cell: Any) -> tuple[Milestone, ...]:
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):  # a table can hold them only as JSON text
            cell = json.loads(cell)
    if isinstance(cell, Mapping):
        cell = [{"name": name, "reward": reward} for name, reward in cell.items() if reward is not None]
    if not cell or isinstance(cell, float):
        return ()
    entries = cell if isinstance(cell, list | tuple) else [cell]
    milestones = tuple(_milestone(entry, DEFAULT_MILESTONE_TOTAL / len(entries)) for entry in entries)
    if len({milestone.name for milestone in milestones}) < len(milestones):
        raise ValueError("two milestones have the same name. Rename one.")
    return milestones


def _milestone(entry: Any, default_reward: float) -> Milestone:
    fields = {"name": entry} if isinstance(entry, str) else entry if isinstance(entry, Mapping) else {}
    reward: Any = default_reward if fields.get("reward") is None else fields["reward"]
    if not (isinstance(fields.get("name"), str) and type(reward) in (int, float) and math.isfinite(reward)):
        raise ValueError(f"the milestone {excerpt(entry)} should look like {{name: opened, reward: 0.25}}.")
    try:
        pattern = None if fields.get("pattern") is None else re.compile(str(fields["pattern"]))
    except re.error as error:
        raise ValueError(f"the pattern of the milestone {fields['name']} is no regular expression: {error}.") from None
    given = (str(key) for key, value in fields.items() if value is not None)
    unread_keys = tuple(key for key in given if key not in ("name", "reward", "pattern", "description"))
    return Milestone(fields["name"], float(reward), pattern, unread_keys)
