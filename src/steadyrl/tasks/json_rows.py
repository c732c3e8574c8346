"""JSON Lines and JSON files, told apart by what they hold, since both are saved under either suffix."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.text import excerpt, open_text, read_text
from steadyrl.tasks.rows import MAX_ROW_CHARACTERS, MAX_ROW_DEPTH, Row

MAX_DOCUMENT_CHARACTERS = 500_000_000  # one JSON document is parsed whole; JSON Lines has no such limit


def read_json(path: Path, prompt_column: str, goal_columns: Collection[str] = ()) -> Iterator[Row]:
    """An object with text in one of the `goal_columns` is a single task, whatever lists it holds."""
    with open_text(path) as file:
        lines = enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1)
        filled = (line.strip() for _, line in lines if line.strip())
        first, second = next(filled, ""), next(filled, "")
    if not first:
        return
    several = second or path.suffix.lower() != ".json"
    if several and not first.startswith("[") and not first.endswith(("{", "[", ",")):
        yield from _lines(path)
    else:
        yield from _document(path, prompt_column, goal_columns)


def _lines(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"{path}:{number}: the row is over {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
            if text := line.lstrip("\ufeff").strip():  # files that were joined keep their byte-order marks
                yield _row(f"{path}:{number}", _parse(text, path, number))


def _document(path: Path, prompt_column: str, goal_columns: Collection[str]) -> Iterator[Row]:
    document = _parse(read_text(path, MAX_DOCUMENT_CHARACTERS), path, 1)
    if isinstance(document, dict) and not any(isinstance(document.get(name), str) for name in goal_columns):
        document = _unwrapped(document, prompt_column)
    for number, value in enumerate(document if isinstance(document, list) else [document], start=1):
        yield _row(f"{path} row {number}", value)


def _unwrapped(document: dict[str, Any], prompt_column: str) -> list[Any]:
    """The rows of `{"data": [rows]}`, of `{"prompt": [...]}` or of pandas' layouts; anything else is a single row."""
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        with suppress(TypeError, ValueError):
            return [dict(zip(document["columns"], cells, strict=True)) for cells in document["data"]]
    if document and all(isinstance(value, dict) and value for value in document.values()):
        labels = list(next(iter(document.values())))
        if all(prompt_column in value for value in document.values()) or all(map(str.isdecimal, document)):
            return list(document.values())
        if "role" not in labels and all(list(column) == labels for column in document.values()):
            return [{name: column[label] for name, column in document.items()} for label in labels]
    lists = [value for value in document.values() if isinstance(value, list) and value]
    if any(isinstance(items[0], dict) and "role" in items[0] for items in lists):
        return [document]
    if prompt_column not in document and len(lists) == 1 and isinstance(lists[0][0], dict):
        return lists[0]
    if len(lists) == len(document) and len({len(items) for items in lists}) == 1:
        return [dict(zip(document, values, strict=True)) for values in zip(*lists, strict=True)]
    return [document]


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{first_line + error.lineno - 1}: not valid JSON at column {error.colno} ({error.msg}). "
            "The file should hold one object on each line, or one list of objects."
        ) from None
    except ValueError as error:
        raise InputError(f"{path}:{first_line}: {error}.") from None
    except RecursionError:
        raise InputError(f"{path}:{first_line}: nested over {MAX_ROW_DEPTH} levels deep. Flatten it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs) and (key := next((key for key, value in pairs if values[key] != value), None)):
        raise ValueError(f"{excerpt(key)} is given two different values. Keep one of them")
    return values


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{place}: a row should be an object such as {{"prompt": "..."}}, not {excerpt(value)}.')
    return Row(place, value)
