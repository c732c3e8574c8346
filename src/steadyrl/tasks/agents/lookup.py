"""Builds the environment that a recipe names: the user's own, tools, an agent, or that of another library."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from steadyrl.core.agent import EnvSpec
from steadyrl.core.errors import InputError
from steadyrl.tasks.agents.agent_host import AgentHost
from steadyrl.tasks.agents.env_host import EnvHost
from steadyrl.tasks.agents.mcp_tools import McpTools
from steadyrl.tasks.agents.requests import Host
from steadyrl.tasks.agents.snapshot import Keeping
from steadyrl.tasks.agents.tool_host import ToolHost
from steadyrl.tasks.agents.tools import ToolEnv
from steadyrl.tasks.user_code import find_callable, import_holder, public_callables, split_reference

Code = str | Callable[..., Any]  # a reference, or what was handed over from Python
LIBRARIES = ("gymnasium", "miniwob", "openenv")


@dataclass(frozen=True)
class EnvSource:
    spec: EnvSpec
    factory: Code | Mapping[str, Callable[..., Any]] | None  # or the agent
    tools: tuple[Code, ...]
    args: Mapping[str, Any]
    keeping: Keeping
    describes: bool  # whether the traits are to hold the tools' schemas


def make_host(source: EnvSource) -> Host:
    spec, code = source.spec, source.factory
    tools = [tool for one in source.tools for tool in _tools(one)]
    if spec.is_native:
        named: Mapping[Any, Code] = code if isinstance(code, Mapping) else {None: code} if code else {}
        factories = {name: partial(_factory(one, spec), **source.args) for name, one in named.items()}
        return ToolHost(tools, McpTools(spec.mcp), factories, source.keeping, source.describes)
    if code is None:
        return EnvHost(ToolEnv(tools, McpTools(spec.mcp)))
    assert not isinstance(code, Mapping), "only environment_factory may be a dict"
    if spec.agent:
        return AgentHost(_agent(code), source.args)
    return EnvHost(_env(_factory(code, spec), dict(source.args)))


def _agent(code: Code) -> Callable[..., Any]:
    if callable(code):
        return code
    holder, name = split_reference(code)
    if not holder:
        raise InputError("name it as file.py:function or package.module:function.")
    return find_callable(import_holder(holder), holder, name, usual=("run",))


def _env(factory: Callable[..., Any], args: dict[str, Any]) -> Any:
    action_names = args.get("action_names")
    if action_names is not None and "action_names" not in inspect.signature(factory).parameters:
        del args["action_names"]  # they are for the gymnasium adapter
    env = factory(**args)
    if "gymnasium" in sys.modules and isinstance(env, sys.modules["gymnasium"].Env):
        from steadyrl.tasks.agents.gym import GymEnv

        return GymEnv(env, action_names)
    missing = [name for name in ("reset", "step") if not callable(getattr(env, name, None))]
    if missing:
        raise InputError(
            f"it has no {missing[0]} method. It needs reset(task, seed) and step(action). If it was written for TRL, "
            "with methods that are tools, set env.tool_format: native."
        )
    return env


def _factory(code: Code, spec: EnvSpec) -> Callable[..., Any]:
    if callable(code):
        return code
    kind, _, name = code.partition(":")
    if kind in LIBRARIES and importlib.util.find_spec(kind) is None:
        raise InputError(f"it needs {kind}. Install it with `pip install {kind}`.")
    if kind == "gymnasium":
        return lambda **args: importlib.import_module(kind).make(name, **args)
    if kind == "miniwob":
        from steadyrl.tasks.agents.browser import MiniWob

        return lambda **args: MiniWob(**{"page": name or None, **args})
    if kind == "openenv":
        from steadyrl.tasks.agents.open_env import OpenEnv

        return partial(OpenEnv, timeout_seconds=spec.timeout_seconds, **({"url": name} if name else {}))
    holder, name = split_reference(code)
    if not holder:
        raise InputError("name it as file.py:Class, package.module:Class, gymnasium:ID, miniwob:PAGE or openenv:URL.")
    module = import_holder(holder)
    classes = [
        key for key, value in _defined_in(module).items() if hasattr(value, "reset" if spec.is_native else "step")
    ]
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
