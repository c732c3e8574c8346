"""Runs a user's agent, which reaches the policy through its own OpenAI client."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.text import excerpt
from steadyrl.tasks.agents.env_host import checked_reward, plain_text
from steadyrl.tasks.agents.requests import AgentRequest, CheckedObservation, EnvTraits
from steadyrl.tasks.awaiting import on_own_loop


class AgentHost:
    def __init__(self, agent: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self._agent, self._args = agent, args
        try:
            inspect.signature(agent).bind("task", "endpoint", **args)
        except TypeError as error:
            raise InputError(f"it should take (task, endpoint), and any env.args by name, but: {error}.") from None

    def traits(self) -> EnvTraits:
        return EnvTraits()

    def answer(self, request: AgentRequest) -> CheckedObservation:
        result = on_own_loop(self._agent(copy.deepcopy(request.task), request.endpoint, **self._args))
        if isinstance(result, str):
            return CheckedObservation(answer=plain_text(result))
        if not (result is None or hasattr(result, "__float__")):
            raise InputError(f"it returned {excerpt(result)}. Return a number, text or None.")
        return CheckedObservation(reward=checked_reward(result))

    def close(self) -> None:
        """It holds nothing between episodes."""
