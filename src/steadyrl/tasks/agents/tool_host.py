"""Runs calls in the model's own format, on functions and on the methods of an environment that was written for TRL."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from steadyrl.core.episodes import ToolCall
from steadyrl.core.errors import InputError
from steadyrl.tasks.agents.env_host import checked_observation, checked_reward, plain_text
from steadyrl.tasks.agents.mcp_tools import McpTools
from steadyrl.tasks.agents.protocol import Observation
from steadyrl.tasks.agents.requests import CallRequest, CheckedObservation, EnvTraits, ResetRequest, ScoreRequest
from steadyrl.tasks.agents.snapshot import EnvSnapshot, Keeping
from steadyrl.tasks.agents.toolbox import Tool, ToolUnreachable, by_name, call_tool, schema_of
from steadyrl.tasks.awaiting import on_shared_loop

ENVIRONMENT_COLUMN = "environment"  # picks a row's factory, where there are several
Factories = Mapping[str | None, Callable[[], Any]]  # None stands for the only one


class ToolHost:
    def __init__(
        self, tools: Sequence[Tool], servers: McpTools, factories: Factories, keeping: Keeping, describes: bool
    ) -> None:
        """Only a host that `describes` its tools loads transformers, which their schemas need."""
        self._functions, self._servers = [*tools, *servers.tools], servers
        self._factories, self._keeping, self._describes = factories, keeping, describes
        self._free: dict[str | None, list[Any]] = {name: [self._make(name)] for name in factories}
        self._lent: list[tuple[str | None, Any]] = []  # that rewards have yet to see
        self._round_number = 0

    def traits(self) -> EnvTraits:
        schemas = {}
        for name, (env, *_) in (self._free or {None: [None]}).items() if self._describes else ():
            schemas[name] = tuple(schema_of(*pair) for pair in self._tools_with(env).items())
        return EnvTraits(scores=bool(self._factories), schemas=schemas)

    def answer(self, request: ResetRequest | CallRequest | ScoreRequest) -> CheckedObservation:
        match request:
            case ResetRequest():
                return self._reset(request)
            case CallRequest():
                return self._call(request)
            case ScoreRequest():
                return self._score()

    def close(self) -> None:
        """An environment's own `close` is one of its tools, as in TRL, and so is not called."""
        self._servers.close()

    def _make(self, name: str | None) -> Any:
        env = self._factories[name]()
        if not callable(getattr(env, "reset", None)):
            raise InputError("it has no reset method. It needs reset(**row).")
        if list(inspect.signature(env.reset).parameters) == ["task", "seed"]:
            raise InputError("it has reset(task, seed), and so reads replies as text. Remove env.tool_format.")
        return env

    def _tools_with(self, env: Any) -> dict[str, Tool]:
        names = [name for name, _ in inspect.getmembers(type(env), inspect.isfunction) if not name.startswith("_")]
        return by_name([*self._functions, *(getattr(env, one) for one in names if one not in ("reset", "get_reward"))])

    def _reset(self, request: ResetRequest) -> CheckedObservation:
        if request.round_number != self._round_number:
            for name, env in self._lent:
                self._free[name].append(env)
            self._lent, self._round_number = [], request.round_number
        self._servers.start_episode()
        self._task = row = dict(copy.deepcopy(request.task))
        if not self._factories:
            self._tools = self._tools_with(None)
            return CheckedObservation()
        self._name = None if None in self._factories else row.pop(ENVIRONMENT_COLUMN)
        free = self._free[self._name]
        if not free:
            free.append(self._make(self._name))
        self._env, self._tools = free[-1], self._tools_with(free[-1])
        parameters = inspect.signature(self._env.reset).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        (first,) = on_shared_loop([self._env.reset(**{k: v for k, v in row.items() if takes_any or k in parameters})])
        return CheckedObservation() if first is None else _as_message(first, {"role": "user"})

    def _call(self, request: CallRequest) -> CheckedObservation:
        """Plain tools run in turn, and then the async ones together. The results keep the order of the calls."""
        started = [self._start(call, request.offered) for call in request.calls]
        shown = []
        for call, result in zip(request.calls, on_shared_loop(started, return_exceptions=True), strict=True):
            if isinstance(result, ToolUnreachable):
                raise result
            result = {"error": str(result)} if isinstance(result, Exception) else result
            shown.append(_as_message(result, {"role": "tool", "name": call.name, "tool_call_id": call.id}))
        rewards = [one.reward for one in shown if one.reward is not None]
        return CheckedObservation(
            text="\n".join(one.text for one in shown),
            images=tuple(image for one in shown for image in one.images),
            reward=sum(rewards) if rewards else None,
            done=any(one.done for one in shown),
            milestones=tuple(name for one in shown for name in one.milestones),
            messages=tuple(message for one in shown for message in one.messages),
        )

    def _start(self, call: ToolCall, offered: frozenset[str]) -> Any:
        if call.name not in offered:
            return ValueError(f"Tool {call.name} not found.")
        try:
            return call_tool(self._tools[call.name], self._task, (), copy.deepcopy(call.arguments))
        except Exception as error:  # most likely the model's arguments, so the model is told
            return error

    def _score(self) -> CheckedObservation:
        (reward,) = on_shared_loop([self._env.get_reward() if hasattr(self._env, "get_reward") else None])
        if self._keeping == "object":
            self._lent.append((self._name, self._free[self._name].pop()))
        return CheckedObservation(reward=checked_reward(reward), environment=EnvSnapshot.of(self._env, self._keeping))


def _as_message(result: Any, fields: Mapping[str, str]) -> CheckedObservation:
    """A list of content blocks keeps its order. Anything else that is no image is shown as `str` spells it."""
    parts = None
    if isinstance(result, list) and result and all(map(_is_block, result)):
        parts = [
            {"type": "text", "text": plain_text(block["text"])} if block["type"] == "text" else {"type": "image"}
            for block in result
        ]
        images = [block.get("image") or block.get("path") for block in result if block["type"] == "image"]
        result = Observation("".join(part.get("text", "") for part in parts), images)
    elif hasattr(result, "getpixel"):
        result = Observation(image=result)
    seen = checked_observation(result if isinstance(result, Observation) else str(result), fields.get("name", "reset"))
    parts = parts or [*({"type": "image"} for _ in seen.images), {"type": "text", "text": seen.text}]
    return replace(seen, messages=({**fields, "content": parts if seen.images else seen.text},))


def _is_block(item: Any) -> bool:
    return isinstance(item, Mapping) and (
        item.get("type") == "image" or (item.get("type") == "text" and "text" in item)
    )
