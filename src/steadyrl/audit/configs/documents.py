"""YAML, JSON and TOML as values with the line of each key."""

import json
import re
import tomllib
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.yaml_text import MAX_DEPTH, Document, parse_yaml

SUFFIXES = (".yaml", ".yml", ".json", ".toml")

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\],:\n]')
_TOML_KEY = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_TOML_LINE = re.compile(rf"[ \t]*(\[*)[ \t]*({_TOML_KEY}(?:[ \t]*\.[ \t]*{_TOML_KEY})*)[ \t]*[=\]]")


def parse_document(text: str, path: str) -> Document:
    name = path.lower()
    if name.endswith((".json", ".ipynb")):
        return _json(text, path)
    return _toml(text, path) if name.endswith(".toml") else parse_yaml(text, path, last_wins=True)


def _too_deep(path: str) -> InputError:
    return InputError(f"{path} nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _json(text: str, path: str) -> Document:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. Check its commas and quotes.") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep(path) from None

    lines: dict[str, int] = {}
    repeats = []
    trail: list[str | int] = []  # a key for each open object, and a position for each open list
    line, last_string, last_line = 1, "", 1
    for token in map(re.Match.group, _JSON_TOKEN.finditer(text)):
        if token == "\n":
            line += 1
        elif token in "{[":
            trail.append("" if token == "{" else 0)
            if len(trail) > MAX_DEPTH:
                raise _too_deep(path)
        elif token in "}]":
            trail.pop()
        elif token == ":":
            trail[-1] = json.loads(last_string)
            if (key := ".".join(map(str, trail))) in lines:
                repeats.append((key, last_line))
            lines[key] = last_line
        elif token == ",":
            trail[-1] = trail[-1] + 1 if isinstance(trail[-1], int) else ""
        else:
            last_string, last_line = token, line
            if trail and isinstance(trail[-1], int):
                lines[".".join(map(str, trail))] = line
    return Document(value, lines, tuple(repeats))


def _toml(text: str, path: str) -> Document:
    try:
        value = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None
    except RecursionError:
        raise _too_deep(path) from None
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        items = (item for nest in level for item in (nest.values() if isinstance(nest, dict) else nest))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise _too_deep(path)

    lines: dict[str, int] = {}
    table, in_string = "", False
    for number, line in enumerate(text.split("\n"), start=1):
        if not in_string and (match := _TOML_LINE.match(line)):
            key = ".".join(part.strip("\"'") for part in re.findall(_TOML_KEY, match[2]))
            if match[1]:
                table = f"{key}."
            if match[1] or match[0].endswith("="):
                lines.setdefault(key if match[1] else table + key, number)
        in_string ^= (line.count('"""') + line.count("'" * 3)) % 2 == 1
    return Document(value, lines)
