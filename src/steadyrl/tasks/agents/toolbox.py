"""What both tool formats need to know of a function: its name, its parameters and its schema."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from steadyrl.core.episodes import ToolSchema
from steadyrl.core.errors import InputError, first_line

Tool = Callable[..., Any]
TASK_PARAMETER = "task"  # a tool with a keyword-only parameter of this name gets the row, unseen by the model


class ToolUnreachable(Exception):
    """The server behind a tool has failed. That is no mistake of the model's, so it is not shown as a result."""


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        name = str(getattr(getattr(tool, "func", tool), "__name__", type(tool).__name__))
        if name in named or name == "<lambda>":
            raise InputError(f"each tool needs a name of its own, and {name} is not one. Define them with def.")
        named[name] = tool
    return named


def call_tool(tool: Tool, task: Mapping[str, Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    return tool(*args, **{**kwargs, **({TASK_PARAMETER: task} if _takes_task(tool) else {})})


def shown_signature(tool: Tool) -> inspect.Signature:
    signature = inspect.signature(tool)
    hidden = TASK_PARAMETER if _takes_task(tool) else None
    return signature.replace(parameters=[one for one in signature.parameters.values() if one.name != hidden])


def schema_of(name: str, tool: Tool) -> ToolSchema:
    """As transformers derives it, and so as TRL shows it."""
    own: ToolSchema | None = getattr(tool, "json_schema", None)
    if own is not None:
        return own
    from transformers.utils.chat_template_utils import get_json_schema

    function, signature = getattr(tool, "func", tool), shown_signature(tool)
    shown: Any = functools.wraps(function)(lambda: None)
    hints = getattr(function, "__annotations__", {}).items()
    shown.__name__, shown.__signature__ = name, signature
    shown.__annotations__ = {key: hint for key, hint in hints if key in (*signature.parameters, "return")}
    try:
        return dict(get_json_schema(shown))
    except Exception as error:
        raise InputError(
            f"the tool {name} has no schema: {first_line(error).removesuffix('.')}. Give it type hints, and a "
            "docstring with an Args section that describes each argument."
        ) from None


def _takes_task(tool: Tool) -> bool:
    """One that is typed as text and described in the docstring is an argument for the model like any other."""
    parameter = inspect.signature(tool).parameters.get(TASK_PARAMETER)
    if parameter is None or parameter.kind is not parameter.KEYWORD_ONLY:
        return False
    is_described = re.search(rf"^\s*{TASK_PARAMETER}\b.*:", inspect.getdoc(tool) or "", re.MULTILINE)
    return not (is_described and parameter.annotation in (str, "str"))
