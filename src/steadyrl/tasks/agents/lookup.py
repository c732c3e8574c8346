"""Builds the environment that a recipe names: the user's own, tools, a gymnasium id or MiniWoB."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.tasks.agents.protocol import Env
from steadyrl.tasks.agents.tools import ToolEnv
from steadyrl.tasks.user_code import find_callable, import_holder, public_callables, split_reference

Code = str | Callable[..., Any]  # a reference, or what was handed over from Python


@dataclass(frozen=True)
class EnvSource:
    factory: Code | None
    tools: tuple[Code, ...]
    args: Mapping[str, Any]


def make_env(source: EnvSource) -> Env:
    if source.factory is None:
        return ToolEnv([tool for code in source.tools for tool in _tools(code)])
    args, factory = dict(source.args), _factory(source.factory)
    action_names = args.get("action_names")
    if action_names is not None and "action_names" not in inspect.signature(factory).parameters:
        del args["action_names"]  # they are for the gymnasium adapter
    env = factory(**args)
    if "gymnasium" in sys.modules and isinstance(env, sys.modules["gymnasium"].Env):
        from steadyrl.tasks.agents.gym import GymEnv

        return GymEnv(env, action_names)
    if missing := [name for name in ("reset", "step") if not callable(getattr(env, name, None))]:
        raise InputError(f"it has no {missing[0]} method. It needs reset(task, seed) and step(action).")
    made: Env = env
    return made


def _factory(code: Code) -> Callable[..., Any]:
    if callable(code):
        return code
    kind, _, name = code.partition(":")
    if kind in ("gymnasium", "miniwob") and importlib.util.find_spec(kind) is None:
        raise InputError(f"it needs {kind}. Install it with `pip install {kind}`.")
    if kind == "gymnasium":
        return lambda **args: importlib.import_module(kind).make(name, **args)
    if kind == "miniwob":
        from steadyrl.tasks.agents.browser import MiniWob

        return lambda **args: MiniWob(**{"page": name or None, **args})
    holder, name = split_reference(code)
    if not holder:
        raise InputError("name it as file.py:Class, package.module:Class, gymnasium:ID or miniwob:PAGE.")
    module = import_holder(holder)
    classes = [key for key, value in _defined_in(module).items() if hasattr(value, "step")]
    return find_callable(module, holder, name, usual=classes if len(classes) == 1 else ("Env", "make_env"))


def _tools(code: Code) -> list[Callable[..., Any]]:
    """A file alone stands for all of the public functions that it defines."""
    if callable(code):
        return [code]
    holder, name = split_reference(code)
    if not holder:
        raise InputError(f"name the tool {name} as file.py:function, or give a whole file.py.")
    module = import_holder(holder)
    if name:
        return [find_callable(module, holder, name, usual=())]
    if not (tools := [value for value in _defined_in(module).values() if not inspect.isclass(value)]):
        raise InputError(f"{holder} defines no public function. Add one.")
    return tools


def _defined_in(module: Any) -> dict[str, Callable[..., Any]]:
    found = public_callables(module).items()
    return {key: value for key, value in found if getattr(value, "__module__", None) == module.__name__}
