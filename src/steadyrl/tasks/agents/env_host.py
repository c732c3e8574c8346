"""Calls an environment that has reset and step, and checks all that it returns."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from steadyrl.core.agent import ActionKind
from steadyrl.core.errors import InputError
from steadyrl.core.text import excerpt
from steadyrl.tasks.agents.protocol import Observation
from steadyrl.tasks.agents.requests import CheckedObservation, EnvTraits, ResetRequest, ScoreRequest, StepRequest
from steadyrl.tasks.awaiting import on_own_loop
from steadyrl.tasks.images import to_image_ref
from steadyrl.tasks.placeholders import listed
from steadyrl.tasks.rewards.styles import MAX_REWARD


class EnvHost:
    def __init__(self, env: Any) -> None:
        self._env = env

    def traits(self) -> EnvTraits:
        def text(name: str) -> str | None:
            value = getattr(self._env, name, None)
            return plain_text(value) if isinstance(value, str) else None

        actions: ActionKind = "gui" if text("actions") == "gui" else "text"
        return EnvTraits(actions, text("guidance"), text("pattern"), callable(getattr(self._env, "score", None)))

    def answer(self, request: ResetRequest | StepRequest | ScoreRequest) -> CheckedObservation:
        match request:
            case ResetRequest():
                first = self._env.reset(copy.deepcopy(request.task), request.seed)
                return checked_observation(on_own_loop(first), "reset")
            case StepRequest():
                return checked_observation(on_own_loop(self._env.step(request.action)), "step")
            case ScoreRequest():
                return CheckedObservation(reward=checked_reward(on_own_loop(self._env.score())))

    def close(self) -> None:
        on_own_loop(self._env.close())


def checked_observation(observation: Any, method: str) -> CheckedObservation:
    if isinstance(observation, str):
        observation = Observation(observation)
    if not isinstance(observation, Observation):
        raise InputError(f"{method} returned {excerpt(observation)}. Return a steadyrl.Observation.")
    if not (isinstance(observation.text, str) and isinstance(observation.goal, str | None)):
        raise InputError(f"{method} gave {excerpt(observation)}, whose text and goal should be strings.")
    try:
        images = [to_image_ref(image) for image in listed(observation.image)]
    except ValueError as error:
        raise InputError(f"in what {method} returned, {error}.") from None
    names = observation.milestones
    return CheckedObservation(
        text=plain_text(observation.text),
        images=tuple(replace(one, source=one.content()) for one in images),  # a file may be overwritten
        goal=observation.goal and plain_text(observation.goal),
        reward=checked_reward(observation.reward),
        done=bool(observation.done),
        milestones=tuple(map(plain_text, [names] if isinstance(names, str) else names)),
        unparseable=bool(observation.unparseable),
    )


def plain_text(text: Any) -> str:
    """A subclass of str from the user's file could not be unpickled by the trainer."""
    return (text if isinstance(text, str) else str(text)).encode(errors="replace").decode()


def checked_reward(value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) and math.isfinite(value) and abs(value) <= MAX_REWARD:
            return float(value)
    raise InputError(f"it gave the reward {excerpt(value)}. Give a finite number, or None.")
