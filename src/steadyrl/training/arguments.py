"""Turns the arguments of the Python functions into a Recipe and the objects that no recipe can hold."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.fields import Section
from steadyrl.core.recipe import FROM_PYTHON, REWARD_MODEL_OBJECT, TOKENIZER_OBJECT, Recipe
from steadyrl.core.recipe_file import load_recipe
from steadyrl.core.run_folder import RunFolder
from steadyrl.core.text import excerpt

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe | None

ROWS_WITHOUT_PROMPTS = (
    {"prompt": [{"role": "user", "content": ""}]},
) * 1024  # for a reset that gives the whole prompt

_NOT_LORA_OPTIONS = (
    *("r", "lora_alpha", "target_modules", "task_type", "inference_mode"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    objects: Mapping[str, Any]  # by the placeholder that stands for each in the recipe
    file: Path | None


@dataclass(frozen=True)
class _Factories:
    """A dict of environment factories, which must not be taken for a section of the recipe."""

    by_name: Mapping[str, Any]


def make_job(source: RecipeSource, overrides: Iterable[str], sections: Mapping[str, Any], tokenizer: Any = None) -> Job:
    if not (tokenizer is None or hasattr(tokenizer, "apply_chat_template")):
        raise InputError(f"tokenizer is {excerpt(tokenizer)}. Pass a loaded tokenizer or processor.")
    objects: dict[str, Any] = {} if tokenizer is None else {TOKENIZER_OBJECT: tokenizer}
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    if file and RunFolder(file).holds_a_run:  # a run folder stands for its recipe
        file = file / "recipe.yaml"
    if source is None and sections.get("environment_factory") and "data" not in sections:
        sections = {**sections, "data": ROWS_WITHOUT_PROMPTS}
    sections = _with_trl_tools(sections)
    layers = [sections] if file or source is None else [source, sections]
    settings = [_settings(_plain(layer), objects) for layer in layers]
    return Job(load_recipe(file, [overrides] if isinstance(overrides, str) else overrides, settings), objects, file)


def _with_trl_tools(sections: Mapping[str, Any]) -> Mapping[str, Any]:
    """TRL's `tools` and `environment_factory` as an env section. As there, repeating a call ends nothing."""
    rest = dict(sections)
    tools, factory = rest.pop("tools", None), rest.pop("environment_factory", None)
    if not tools and factory is None:
        return rest
    own = _plain(rest.get("env") or {})
    if not isinstance(own, Mapping) or own.keys() & {"name", "agent"}:
        raise InputError("tools and environment_factory take the place of env.name and env.agent. Remove those.")
    if not (factory is None or callable(factory) or isinstance(factory, Mapping)):
        raise InputError(f"environment_factory is {excerpt(factory)}. Pass the class, or a function that makes one.")
    env: dict[str, Any] = {"tool_format": "native", "stuck_turns": 0} | ({"tools": tools} if tools else {})
    if factory is not None:
        env["name"] = _Factories(dict(factory)) if isinstance(factory, Mapping) else factory
    return rest | {"env": env | dict(own)}


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _settings(given: Mapping[str, Any], objects: dict[str, Any]) -> dict[str, Any]:
    settings = dict(given)
    if not isinstance(settings.get("model"), str | None):
        settings["model"] = _model(settings["model"], objects)
    if "data" in settings:
        data = settings["data"] = (
            dict(settings["data"]) if isinstance(settings["data"], Mapping) else {"train": settings["data"]}
        )
        for key in data.keys() & {"train", "eval"}:
            if data[key] is not None and not isinstance(data[key], str):
                objects[f"{FROM_PYTHON}:{key}"] = _rows(data[key], f"data.{key}")
                data[key] = f"{FROM_PYTHON}:{key}"
    if not isinstance(settings.get("warm_start"), str | None):
        settings["warm_start"] = _warm_start(settings["warm_start"], objects)
    if settings.get("rewards", ()) is None:
        del settings["rewards"]
    if "rewards" in settings:
        entries = settings["rewards"] if isinstance(settings["rewards"], list | tuple) else [settings["rewards"]]
        settings["rewards"] = [_reward(_plain(entry), objects) for entry in entries]
    if settings.get("env") is not None:
        settings["env"] = _env(settings["env"], objects)
    return settings


def _model(given: Any, objects: dict[str, Any]) -> Any:
    model = dict(given) if isinstance(given, Mapping) else {"name": given}
    loaded, lora = model.get("name"), model.get("lora")
    loaded = getattr(loaded, "_orig_mod", loaded)  # inside torch.compile's wrapper
    if hasattr(loaded, "named_parameters"):
        if not hasattr(loaded, "config"):
            raise InputError(
                f"model is a {type(loaded).__name__}. Pass a transformers model or a PeftModel, unwrapped."
            )
        model["name"] = f"{FROM_PYTHON}:model"
        objects[model["name"]] = loaded
    if hasattr(loaded, "get_base_model"):
        if lora or model.get("adapter"):
            raise InputError("model is a PeftModel, whose own adapter is trained. Remove model.lora and model.adapter.")
        model |= {"adapter": f"{FROM_PYTHON}:adapter", "lora": None}
    if hasattr(lora, "peft_type"):
        model["lora"] = _lora(lora)
    return model


def _lora(config: Any) -> dict[str, Any]:
    """A peft.LoraConfig as the recipe's section. Its other settings are kept if they are not at their defaults."""
    if type(config).__name__ != "LoraConfig":
        raise InputError(f"model.lora is a {type(config).__name__}. Give a peft.LoraConfig.")
    values, defaults = config.to_dict(), type(config)().to_dict()
    names = [field.name for field in fields(config) if field.name not in _NOT_LORA_OPTIONS]
    options = {name: values[name] for name in names if values.get(name) != defaults.get(name)}
    section = {"rank": config.r, "alpha": math.ceil(config.lora_alpha), "targets": ["all-linear"]}
    if config.lora_alpha % 1:
        options["lora_alpha"] = config.lora_alpha
    if isinstance(config.target_modules, set | list | tuple) and config.target_modules:
        section["targets"] = sorted(config.target_modules)
    elif config.target_modules != "all-linear":  # a regular expression, or None for peft's own choice
        options["target_modules"] = config.target_modules
    try:
        return section | {"options": json.loads(json.dumps(options, default=sorted))}
    except TypeError:
        raise InputError(f"The LoraConfig's settings cannot be saved with the run: {excerpt(options, 200)}.") from None


def _env(given: Any, objects: dict[str, Any]) -> dict[str, Any]:
    env = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = env.get("name")
    if hasattr(name, "step") and not isinstance(name, type):
        raise InputError(
            "env is one instance, and each episode needs its own. Pass the class, or a function that makes one."
        )
    if callable(name) or isinstance(name, _Factories):
        env["name"] = _stand_in(name.by_name if isinstance(name, _Factories) else name, objects)
    if callable(env.get("agent")):
        env["agent"] = _stand_in(env["agent"], objects)
    if "tools" in env:
        tools = env["tools"] if isinstance(env["tools"], list | tuple) else [env["tools"]]
        env["tools"] = [_stand_in(tool, objects) if callable(tool) else _plain(tool) for tool in tools]
    return env


def _warm_start(given: Any, objects: dict[str, Any]) -> dict[str, Any]:
    section = dict(given) if isinstance(given, Mapping) else {"data": given}
    if isinstance(section.get("data"), str | None):
        return section
    objects[f"{FROM_PYTHON}:warm_start"] = _rows(section["data"], "warm_start.data")
    return section | {"data": f"{FROM_PYTHON}:warm_start"}


def _rows(rows: Any, key: str) -> Any:
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping):
        raise InputError(f"{key} is a {type(rows).__name__}. Give a path, a list of dicts or a datasets.Dataset.")
    return rows


def _reward(entry: Any, objects: dict[str, Any]) -> Any:
    entry = {"function": entry} if callable(entry) else entry
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if type(function).__name__.endswith("ForSequenceClassification"):
        placeholder = f"{REWARD_MODEL_OBJECT}-{len(objects)}"
        name = Path(getattr(function, "name_or_path", "")).name or "reward_model"
        entry = {"name": name, **entry, "function": placeholder}
        objects |= {placeholder: function, f"{placeholder}:tokenizer": entry.pop("tokenizer", None)}
    elif type(function).__name__.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        raise InputError(f"A reward is a {type(function).__name__}. Load it with AutoModelForSequenceClassification.")
    if not (isinstance(entry, Mapping) and callable(entry.get("function"))):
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
