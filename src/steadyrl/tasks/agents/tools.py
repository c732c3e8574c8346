"""Plain Python functions as an environment. A reply either calls one, or is the final answer."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.text import without_secrets
from steadyrl.tasks.agents.calls import find_calls
from steadyrl.tasks.agents.protocol import Observation

TASK_PARAMETER = "task"  # a tool with a keyword-only parameter of this name gets the row, unseen by the model


class ToolEnv:
    def __init__(self, tools: Sequence[Callable[..., Any]]) -> None:
        self._tools = {_name(tool): tool for tool in tools}
        if len(self._tools) < len(tools) or not all(name.isidentifier() for name in self._tools):
            raise InputError("each tool needs a name of its own, and a lambda has none. Define them with def.")
        listing = "\n".join(_described(name, tool) for name, tool in self._tools.items())
        self.guidance = (
            f"You have these tools:\n{listing}\n"
            "To use one, reply with its call alone, and you will get the result. Any other reply is your final answer."
        )
        self.pattern = (
            rf" ?({'|'.join(map(re.escape, self._tools))})\([^\n]*\)|[^(]*"  # a whole call, or an answer without one
        )
        self._task: Mapping[str, Any] = {}
        self._runner = asyncio.Runner()  # one loop for all calls, since HTTP clients bind to theirs

    def reset(self, task: Mapping[str, Any], seed: int) -> Observation:
        self._task = task
        return Observation()

    def step(self, action: str) -> Observation:
        if not (calls := list(find_calls(action, self._tools))):
            return Observation(done=True)
        if (call := calls[0]) is None:
            return Observation(unparseable=True)
        tool = self._tools[call.name]
        try:
            result = tool(*call.args, **{**call.kwargs, **({TASK_PARAMETER: self._task} if _takes_task(tool) else {})})
            result = self._runner.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:  # most likely the model's arguments, so the model is told
            return Observation(without_secrets(f"Error: {type(error).__name__}: {error}"))
        if isinstance(result, Observation):
            return replace(result, text=without_secrets(result.text))
        if hasattr(result, "getpixel"):
            return Observation(image=result)
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return Observation(without_secrets(f"Result: {text}"))

    def close(self) -> None:
        self._runner.close()


def _name(tool: Callable[..., Any]) -> str:
    return str(getattr(getattr(tool, "func", tool), "__name__", type(tool).__name__))


def _takes_task(tool: Callable[..., Any]) -> bool:
    parameter = inspect.signature(tool).parameters.get(TASK_PARAMETER)
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def _described(name: str, tool: Callable[..., Any]) -> str:
    signature = inspect.signature(tool)
    shown = [p for p in signature.parameters.values() if not (p.name == TASK_PARAMETER and _takes_task(tool))]
    summary = " ".join((inspect.getdoc(getattr(tool, "func", tool)) or "").split("\n\n")[0].split())
    return f"{name}{signature.replace(parameters=shown, return_annotation=signature.empty)}: {summary}".rstrip(": ")
