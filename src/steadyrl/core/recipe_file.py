"""Builds a Recipe from a file, settings given in Python and `a.b=value` overrides, in that order."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from steadyrl.core.errors import InputError
from steadyrl.core.findings import Refusal
from steadyrl.core.judge import JUDGE
from steadyrl.core.recipe import FROM_PYTHON, Recipe, names_a_reward_model
from steadyrl.core.recipe_errors import explain, refusals
from steadyrl.core.text import read_text
from steadyrl.core.yaml_text import parse_yaml

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TASK_SUFFIXES = (".yaml", ".yml")
TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2")

_SHORTHANDS = {
    "model": "name",
    "data": "train",
    "env": "name",
    "algorithm": "preset",
    "vllm": "servers",
    "rewards": "function",
    "warm_start": "data",
    "teacher": "name",
}
_INPUT_PATHS = (
    "model.name",
    "model.adapter",
    "data.train",
    "data.eval",
    "data.template",
    "data.chat_template",
    "data.image_folder",
    "warm_start.data",
    "teacher.name",
    "teacher.adapter",
)
# On a command line these are text as typed: YAML would misread `Answer: {{ x }}` or `runs/#1`.
_TEXT_KEYS = (*_INPUT_PATHS, "model.revision", "data.system_prompt", "data.prompt_column", "run.output", "run.project")
_TEXT_LISTS = ("sampling.stop_strings",)
_TEXT_PREFIXES = ("env.wording.", "sampling.constraint.regex", "sampling.constraint.lark")


def load_recipe(
    path: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    settings: Iterable[Mapping[str, Any]] = (),
) -> Recipe:
    """Paths in the file are relative to it. Other paths are tried in the current folder, then beside the file."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    folders = [Path.cwd()]
    if path is not None:
        values, places = _read(Path(path))
        folders.append(Path(path).absolute().parent)
        _anchor_paths(values, folders[1:])
    for layer in settings:
        for key, value in _leaves(_expanded(copy.deepcopy(dict(layer)))):
            _assign(values, key, value)
            places[key] = "arguments"
    _override(values, overrides, places)
    _anchor_paths(values, folders)
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise explain(error, values, places) from None


def check_recipe(given: Mapping[str, Any], overrides: Iterable[str] = ()) -> tuple[Recipe | None, list[Refusal]]:
    """For values that were read elsewhere. Paths stay as they are written."""
    values = _expanded({key: copy.deepcopy(value) for key, value in given.items() if value is not None})
    _override(values, overrides, {})
    try:
        return Recipe.model_validate(values), []
    except ValidationError as error:
        return None, refusals(error, values)


def _override(values: dict[str, Any], overrides: Iterable[str], places: dict[str, str]) -> None:
    for override in overrides:
        for key, value in _leaves(_parse_override(override)):
            if (section := key.partition(".")[0]) not in values:
                places[section] = "override"
            _assign(values, key, value)
            places[key] = "override"
        _expanded(values)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    document = parse_yaml(read_text(path), str(path))
    if not isinstance(document.value, dict):
        raise InputError(f"{path} is not a recipe: it should hold sections such as model, data and rewards.")
    places = {"": str(path)} | {key: f"{path}:{line}" for key, line in document.lines.items()}
    return _expanded({key: value for key, value in document.value.items() if value is not None}), places


def _expanded(values: dict[str, Any]) -> dict[str, Any]:
    """Write out `model: NAME` and its like, so that later settings have a section to land in."""
    for key in values.keys() & _SHORTHANDS.keys():
        if key == "rewards":
            entries = values[key] if isinstance(values[key], list | tuple) else [values[key]]
            values[key] = [{"function": entry} if isinstance(entry, str) else entry for entry in entries]
        elif isinstance(values[key], str):
            values[key] = {_SHORTHANDS[key]: values[key]}
    return values


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Settings one by one, so that a section given later changes only the keys that it names."""
    for key, value in values.items():
        is_whole = key in ("args", "constraint", "options") or f"{prefix}{key}" == "algorithm.components"
        if isinstance(value, Mapping) and value and not is_whole:
            yield from _leaves(value, f"{prefix}{key}.")
        elif value != {} or "." in f"{prefix}{key}":
            yield f"{prefix}{key}", value


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"{override!r} is not an override. Write it as section.key=value, as in optimizer.lr=1e-5.")
    if key in _TEXT_LISTS and (not text.startswith(("[", '"', "'")) or re.fullmatch(r"\[/?[A-Z_]+\]", text)):
        return {key: text}
    if (key in _TEXT_KEYS or key.startswith(_TEXT_PREFIXES)) and text != "null":
        return {key: text}
    return _expanded({key: parse_yaml(text, f"override {key}").value})


def _assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    holder: Any = values
    parts = dotted.split(".")
    for depth, part in enumerate(parts, start=1):
        slot: str | int = part
        if isinstance(holder, list):
            if not (part.isdecimal() and int(part) < len(holder)):
                raise InputError(f"Cannot set {dotted}: {part} should be a list position, 0 to {len(holder) - 1}.")
            slot = int(part)
        elif depth < len(parts) and not isinstance(holder.get(part), dict | list):
            holder[part] = {}
        if depth == len(parts):
            holder[slot] = value
        else:
            holder = holder[slot]
            if not isinstance(holder, dict | list):
                raise InputError(f"Cannot set {dotted}: {'.'.join(parts[:depth])} holds no settings.")


def _anchor_paths(values: dict[str, Any], folders: Sequence[Path]) -> None:
    """Make paths absolute. What is neither on disk nor shaped like a file is a hub name, a module or a template."""
    for dotted in (*_INPUT_PATHS, "run.output", "vllm.weights_folder"):
        name, key = dotted.split(".")
        section = values.get(name)
        if not (isinstance(section, dict) and isinstance(text := section.get(key), str) and text):
            continue
        if dotted in ("run.output", "vllm.weights_folder"):
            section[key] = _anchored(text, folders[:1])
        elif dotted == "data.image_folder":
            section[key] = _anchored(text, folders)
        elif key.endswith("template"):
            if names_a_template_file(text):
                section[key] = _anchored(text, folders)
        elif _is_path(text, folders) or _is_path(text.rpartition("@")[0], folders):
            section[key] = _anchored(text, folders)
    vllm = values.get("vllm")
    if isinstance(vllm, dict) and "/" in str(vllm.get("launch")):
        vllm["launch"] = _anchored(str(vllm["launch"]), folders)
    for reward in values.get("rewards", ()):
        if isinstance(reward, dict) and isinstance(function := reward.get("function"), str):
            reward["function"] = _anchored_reward(function, folders)
    env = values.get("env")
    for key in env.keys() & {"name", "tools", "agent"} if isinstance(env, dict) else ():
        given = values["env"][key]
        many = isinstance(given, list | tuple)
        values["env"][key] = [_anchored_code(one, folders) for one in given] if many else _anchored_code(given, folders)
    servers = env.get("mcp") if isinstance(env, dict) else None
    for server in servers if isinstance(servers, list | tuple) else [servers]:
        if isinstance(server, dict) and isinstance(server.get("args"), list):
            server["args"] = [_anchored_script(str(word), folders) for word in server["args"]]


def _anchored_reward(function: str, folders: Sequence[Path]) -> Any:
    is_model_folder = any(os.path.isfile(folder / function / "config.json") for folder in folders)  # noqa: PTH113
    if (is_model_folder and function != JUDGE) or (names_a_reward_model(function) and _is_path(function, folders)):
        return _anchored(function, folders)
    return _anchored_code(function, folders)


def _anchored_script(word: str, folders: Sequence[Path]) -> str:
    return _anchored(word, folders) if word.endswith((".py", ".js")) and not word.startswith("-") else word


def _anchored_code(reference: Any, folders: Sequence[Path]) -> Any:
    if not isinstance(reference, str):
        return reference
    file, colon, name = reference.rpartition(":") if ":" in reference else (reference, "", "")
    return _anchored(file, folders) + colon + name if file.endswith(".py") else reference


def names_a_template_file(text: str) -> bool:
    return "{" not in text and text.lower().endswith((*TEMPLATE_SUFFIXES, ".txt"))


def _is_path(text: str, folders: Sequence[Path]) -> bool:
    if not text or text.startswith(FROM_PYTHON):
        return False
    if text.lower().endswith(DATA_SUFFIXES + TASK_SUFFIXES) or text.startswith((".", "~", "/")):
        return True
    return any(os.path.exists(folder / text) for folder in folders)  # noqa: PTH110 - never raises on an odd name


def _anchored(text: str, folders: Sequence[Path]) -> str:
    paths = [os.path.normpath(folder / os.path.expanduser(text)) for folder in folders]  # noqa: PTH111 - as above
    return next(filter(os.path.exists, paths), paths[0])
