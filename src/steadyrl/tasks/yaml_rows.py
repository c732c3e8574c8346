"""Tasks written by hand: a folder with a YAML file for each, or one file with a list of them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding
from steadyrl.core.text import excerpt, read_text
from steadyrl.core.yaml_text import as_typed, parse_yaml
from steadyrl.tasks.rows import Row, folded

_SETTINGS = ("reward", "milestones", "options")  # that steadyrl itself reads, as numbers and switches


def read_yaml(path: Path, text_columns: Collection[str]) -> Iterator[Row]:
    """YAML would read `yes`, `007` and `3.10` as True, 7 and 3.1. In the `text_columns` they stay as typed."""
    source, names = read_text(path), set(map(folded, text_columns))
    document = parse_yaml(source, str(path))
    value, typed = document.value, as_typed(source)
    if isinstance(value, dict) and {"model", "data"} <= value.keys():
        raise InputError(f"{path} is a recipe, not a task. Keep the tasks in a folder of their own.")
    cut_off = _cut_by_a_comment(source, path)
    if isinstance(value, list):
        for number, task in enumerate(value):
            row = _row(f"{path}:{document.lines[str(number)]}", task, typed[number], names, path)
            yield replace(row, doubts=row.doubts + cut_off)
    else:
        row = _row(str(path), value, typed, names, path)
        yield replace(row, values={"id": path.stem, **row.values}, doubts=row.doubts + cut_off)


def _cut_by_a_comment(source: str, path: Path) -> tuple[Finding, ...]:
    """A comment that someone means has a space after its #, which `issue #5` has not."""
    found = re.search(r"^[ -]*(prompt|answer): [^\s'\"|>\[{][^#\n]* (#[^\s#].*)", source, re.MULTILINE)
    if not found:
        return ()
    line = source.count("\n", 0, found.start()) + 1
    message = f"{path}:{line}: YAML takes {excerpt(found[2])} for a comment, so it is not a part of the {found[1]}."
    return (Finding("yaml-comment", "warning", message, "If it should be, put the whole text in quotes."),)


def _row(place: str, task: object, typed: Any, text_columns: Collection[str], path: Path) -> Row:
    if not (isinstance(task, dict) and task):
        raise InputError(f"{place}: a task should hold `key: value` lines, such as `prompt: ...`, not {excerpt(task)}.")
    doubts = []

    def restored(name: str, value: Any, as_text: Any, is_text: bool) -> Any:
        is_text = is_text or folded(name) in text_columns
        if isinstance(value, dict) and name not in _SETTINGS:
            return {key: restored(str(key), item, as_text.get(str(key), item), is_text) for key, item in value.items()}
        if isinstance(value, list) and name not in _SETTINGS:
            return [restored(name, *pair, is_text) for pair in zip(value, as_text, strict=True)]
        is_as_typed = str(as_text).lower() == str(value).lower() and name != "prompt"
        if not isinstance(value, int | float) or is_as_typed or name in _SETTINGS:
            return value
        if not is_text:
            message = f"{place}: YAML reads `{name}: {as_text}` as {value}."
            doubts.append(
                Finding("yaml-retyped", "warning", message, f"If it is text, quote it. If not, write {value}.")
            )
        return as_text if is_text else value

    values = {str(name): value for name, value in restored("", task, typed, is_text=False).items()}
    return Row(place, values, path.parent, doubts=tuple(doubts))
