"""Plain Python functions as an environment, called in the text format. A reply calls some, or is the final answer."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.tasks.agents.calls import ParsedCall, find_tool_calls
from steadyrl.tasks.agents.mcp_tools import McpTools
from steadyrl.tasks.agents.protocol import Observation
from steadyrl.tasks.agents.toolbox import Tool, ToolUnreachable, by_name, call_tool, shown_signature
from steadyrl.tasks.awaiting import on_own_loop
from steadyrl.tasks.placeholders import listed

RESULT_PREFIX = "Result: "


class ToolEnv:
    def __init__(self, tools: Sequence[Tool], servers: McpTools | None = None) -> None:
        self._servers = servers or McpTools(())
        self._tools = by_name([*tools, *self._servers.tools])
        odd_names = [name for name in self._tools if not name.isidentifier()]
        if odd_names:
            raise InputError(f"{odd_names[0]} cannot be written as a call. Set env.tool_format: native.")
        listing = "\n".join(_described(name, tool) for name, tool in self._tools.items())
        self.guidance = (
            f"You have these tools:\n{listing}\n"
            "To use one, reply with its call alone, and you will get the result. Any other reply is your final answer."
        )
        # A whole call, or an answer without one.
        self.pattern = rf" ?({'|'.join(map(re.escape, self._tools))})\([^\n]*\)|[^(]*"
        self._task: Mapping[str, Any] = {}

    def reset(self, task: Mapping[str, Any], seed: int) -> Observation:
        self._task = task
        self._servers.start_episode()
        return Observation()

    def step(self, action: str) -> Observation:
        calls = find_tool_calls(action, self._tools)
        if not calls:
            return Observation(done=calls is not None, unparseable=calls is None)
        results = list(map(self._run, calls))
        rewards = [result.reward for result in results if result.reward is not None]
        return Observation(
            text="\n".join(result.text for result in results if result.text),
            image=[image for result in results for image in listed(result.image)],
            reward=sum(rewards) if rewards else None,
            done=any(result.done for result in results),
            milestones=[name for result in results for name in listed(result.milestones)],
            unparseable=any(result.unparseable for result in results),
        )

    def _run(self, call: ParsedCall) -> Observation:
        try:
            result = on_own_loop(call_tool(self._tools[call.name], self._task, call.args, call.kwargs))
        except ToolUnreachable:
            raise
        except Exception as error:  # most likely the model's arguments, so the model is told
            return Observation(f"Error: {type(error).__name__}: {error}")
        if isinstance(result, Observation):
            return result
        if hasattr(result, "getpixel"):
            return Observation(image=result)
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return Observation(RESULT_PREFIX + text)

    def close(self) -> None:
        self._servers.close()


def _described(name: str, tool: Tool) -> str:
    signature = shown_signature(tool)
    summary = " ".join((inspect.getdoc(getattr(tool, "func", tool)) or "").split("\n\n")[0].split())
    return f"{name}{signature.replace(return_annotation=signature.empty)}: {summary}".rstrip(": ")
