"""Turns the arguments of the Python functions into a Recipe and the objects that no recipe can hold."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.fields import Section
from steadyrl.core.recipe import FROM_PYTHON, Recipe
from steadyrl.core.recipe_file import load_recipe

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe | None


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    objects: Mapping[str, Any]  # by the placeholder that stands for each in the recipe
    file: Path | None


def make_job(source: RecipeSource, overrides: Iterable[str], sections: Mapping[str, Any]) -> Job:
    objects: dict[str, Any] = {}
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    if file and (file / "run.json").is_file():  # a run folder stands for its recipe
        file = file / "recipe.yaml"
    layers = [sections] if file or source is None else [source, sections]
    settings = [_settings(_plain(layer), objects) for layer in layers]
    return Job(load_recipe(file, [overrides] if isinstance(overrides, str) else overrides, settings), objects, file)


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _settings(given: Mapping[str, Any], objects: dict[str, Any]) -> dict[str, Any]:
    settings = dict(given)
    if "data" in settings:
        data = settings["data"] = (
            dict(settings["data"]) if isinstance(settings["data"], Mapping) else {"train": settings["data"]}
        )
        for key in data.keys() & {"train", "eval"}:
            if data[key] is not None and not isinstance(data[key], str):
                objects[f"{FROM_PYTHON}:{key}"] = _rows(data[key], key)
                data[key] = f"{FROM_PYTHON}:{key}"
    if "rewards" in settings:
        entries = settings["rewards"] if isinstance(settings["rewards"], list | tuple) else [settings["rewards"]]
        settings["rewards"] = [_reward(_plain(entry), objects) for entry in entries]
    if settings.get("env") is not None:
        settings["env"] = _env(settings["env"], objects)
    return settings


def _env(given: Any, objects: dict[str, Any]) -> dict[str, Any]:
    env = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = env.get("name")
    if hasattr(name, "step") and not isinstance(name, type):
        raise InputError(
            "env is one instance, and each episode needs its own. Pass the class, or a function that makes one."
        )
    if callable(name):
        env["name"] = _stand_in(name, objects)
    if "tools" in env:
        tools = env["tools"] if isinstance(env["tools"], list | tuple) else [env["tools"]]
        env["tools"] = [_stand_in(tool, objects) if callable(tool) else _plain(tool) for tool in tools]
    return env


def _rows(rows: Any, key: str) -> Any:
    if hasattr(rows, "iterrows"):  # a pandas frame iterates over its column names
        records = rows.to_dict("records")
        return [
            {key: cell.tolist() if hasattr(cell, "tolist") else cell for key, cell in row.items()} for row in records
        ]
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping):
        raise InputError(f"data.{key} is a {type(rows).__name__}. Give a path, a list of dicts or a datasets.Dataset.")
    return rows


def _reward(entry: Any, objects: dict[str, Any]) -> Any:
    entry = {"function": entry} if callable(entry) else entry
    if not (isinstance(entry, Mapping) and callable(function := entry.get("function"))):
        return entry
    return {"name": _name(function), **entry, "function": _stand_in(function, objects)}


def _name(function: Any) -> str:
    named = getattr(function, "func", function)  # a functools.partial goes by the function that it wraps
    return str(getattr(named, "__name__", type(named).__name__)).strip("<>")


def _stand_in(function: Any, objects: dict[str, Any]) -> str:
    placeholder = f"{FROM_PYTHON}:{_name(function)}"
    while placeholder in objects:
        placeholder += "'"
    objects[placeholder] = function
    return placeholder
