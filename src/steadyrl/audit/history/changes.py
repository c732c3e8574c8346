"""A change of one setting in one commit, as it is reported."""

import re
from dataclasses import dataclass
from typing import Any

from steadyrl.audit.frameworks.keys import Effect
from steadyrl.audit.history.comparison import Difference, Kind
from steadyrl.audit.history.effects import Judge, Setup
from steadyrl.audit.history.repository import Commit
from steadyrl.audit.history.walk import Step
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


def edit_of(step: Step, setup: Setup) -> Edit:
    judge = Judge(setup, step.before, step.after, step.commit.day)
    changes = tuple(_change(step.commit, one, judge) for one in step.differences)
    return Edit(step.commit, step.after.path, step.before_sha, step.before.path, changes)


def _change(commit: Commit, difference: Difference, judge: Judge) -> Change:
    before, after, judgement = difference.before, difference.after, judge.judge(difference)
    return Change(
        sha=commit.sha,
        author=commit.author,
        date=commit.day,
        subject=commit.subject,
        kind=difference.kind,
        param=difference.key,
        previous_param=difference.previous_key,
        before=masked(difference.key, before.value) if before else None,
        after=masked(difference.key, after.value) if after else None,
        file=next(one.origin.file for one in (after, before) if one),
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
    if isinstance(value, float) and not -1e309 < value < 1e309:
        return str(value)  # JSON has no such number
    if not isinstance(value, str) or not value:
        return value
    return MASK if is_secret_key(key.rpartition(".")[2]) else without_secrets(value)


def masked_line(line: str) -> str:
    def hide(match: re.Match[str]) -> str:
        return match[1] + match[2] + MASK if is_secret_key(match[1]) else match[0]

    return without_secrets(
        re.sub(r"(?<![\w-])([\w-]+)([\"']?(?:\s*:\s*str\s*=|\s*[:=]|(?<=key)|(?<=token))\s*)(?=\S)[^\s{]*", hide, line)
    )


def shown(value: Any, max_characters: int = 200) -> str:
    text = to_json(value)
    return text if len(text) <= max_characters else text[: max_characters - 3] + "..."
