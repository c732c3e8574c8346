"""A change of one setting in one commit, as it is reported."""

import math
import re
from dataclasses import dataclass
from typing import Any

from steadyrl.audit.frameworks.keys import Effect
from steadyrl.audit.history.comparison import Difference, Kind
from steadyrl.audit.history.effects import Judge, KnownFramework
from steadyrl.audit.history.repository import Commit
from steadyrl.audit.history.walk import RevisionDiff
from steadyrl.core.files import to_json
from steadyrl.core.text import is_secret_key, without_secrets

MASK = "***"
BY_IMPORTANCE: tuple[Effect, ...] = ("learning", "unknown", "resources", "none")


@dataclass(frozen=True)
class Change:
    sha: str
    author: str | None
    date: str | None  # the author date, in UTC
    subject: str
    kind: Kind
    param: str  # its name after this commit
    previous_param: str | None  # if the commit renamed or moved it
    before: Any
    after: Any
    file: str | None
    line_number: int | None  # in the file after the commit; None for a removed key
    effect: Effect
    reason: str


@dataclass(frozen=True)
class Edit:
    """One commit's changes, and what is needed to read its two sides again."""

    commit: Commit
    path: str
    before_sha: str | None
    before_path: str
    changes: tuple[Change, ...]


def edit_of(step: RevisionDiff, setup: KnownFramework) -> Edit:
    judge = Judge(setup, step.before, step.after, step.commit.day)
    changes = tuple(_change(step.commit, one, judge, step.after.path) for one in step.differences)
    return Edit(step.commit, step.after.path, step.before_sha, step.before.path, changes)


def _change(commit: Commit, difference: Difference, judge: Judge, path: str) -> Change:
    before, after, judgement = difference.before, difference.after, judge.judge(difference)
    key = next(filter(_is_secret, (difference.key, difference.previous_key or "")), difference.key)
    return Change(
        sha=commit.sha,
        author=commit.author,
        date=commit.day,
        subject=commit.subject,
        kind=difference.kind,
        param=difference.key,
        previous_param=difference.previous_key,
        before=masked(key, before.value) if before else None,
        after=masked(key, after.value) if after else None,
        file=next(one.origin.file or path for one in (after, before) if one),
        line_number=after.origin.line if after else None,
        effect=judgement.effect,
        reason=judgement.reason,
    )


def masked(key: str, value: Any) -> Any:
    """A token that was once committed stays out of reports."""
    if isinstance(value, dict):
        return {name: masked(str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked(key, item) for item in value]
    if _is_secret(key) and value not in (None, "", True, False):
        return MASK
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such number
    return (
        re.sub(r"(?<![\w-])([\w-]+)=\S+", _without_value, without_secrets(value)) if isinstance(value, str) else value
    )


def masked_line(line: str) -> str:
    """Whatever follows a secret's name is left out, since it may be quoted, typed or spaced in any way."""
    names = (name for name in re.finditer(r"[\w-]+", line) if _is_secret(name[0]) or name[0] == "login")
    found = next((name for name in names if "#" not in line[: name.start()] or "=" in line[name.end() :]), None)
    return without_secrets(line if found is None else f"{line[: found.end()]} {MASK}")


def _is_secret(key: str) -> bool:
    return is_secret_key(key.rpartition(".")[2])


def _without_value(assignment: re.Match[str]) -> str:
    return f"{assignment[1]}={MASK}" if _is_secret(assignment[1]) else assignment[0]


def shown(value: Any, max_characters: int = 200) -> str:
    text = to_json(value)
    return text if len(text) <= max_characters else text[: max_characters - 3] + "..."
