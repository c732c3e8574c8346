"""Hosts one environment, in a process or a thread, and checks all that it returns."""

import copy
import math
import random
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import cloudpickle

from steadyrl.core.agent import ActionKind
from steadyrl.core.errors import InputError
from steadyrl.core.pictures import Picture
from steadyrl.core.text import excerpt
from steadyrl.tasks.agents.gui import Action
from steadyrl.tasks.agents.lookup import EnvSource, make_env
from steadyrl.tasks.agents.protocol import Env, Observation
from steadyrl.tasks.images import to_picture
from steadyrl.tasks.isolation import Lost
from steadyrl.tasks.placeholders import listed
from steadyrl.tasks.rewards.styles import MAX_REWARD
from steadyrl.tasks.user_code import describe_exception


@dataclass(frozen=True)
class Reset:
    task: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class Step:
    action: Action | str


@dataclass(frozen=True)
class Finish:
    """Asks for the environment's final score."""


@dataclass(frozen=True)
class Traits:
    actions: ActionKind
    guidance: str | None
    pattern: str | None
    scores: bool


@dataclass(frozen=True)
class Seen:
    """An Observation, checked."""

    text: str = ""
    images: tuple[Picture, ...] = ()
    goal: str | None = None
    reward: float | None = None
    done: bool = False
    milestones: tuple[str, ...] = ()
    unparseable: bool = False


class Line(Protocol):
    def send(self, obj: Any) -> None: ...
    def recv(self) -> Any: ...


def serve(trainer: Line) -> None:
    """Ends at the first failure, since the environment's state is then unknown."""
    source: EnvSource | bytes = trainer.recv()
    own_process, env = isinstance(source, bytes), None
    try:
        try:
            env = make_env(cloudpickle.loads(source) if isinstance(source, bytes) else source)
            reply: Traits | Seen | Lost = _traits(env)
        except (Exception, SystemExit) as error:
            reply = _lost(error)
        while True:
            trainer.send(reply)
            if env is None or isinstance(reply, Lost):
                return
            request = trainer.recv()
            if own_process and isinstance(request, Reset):
                _seed_globals(request.seed)
            try:
                reply = _answer(env, request)
            except (Exception, SystemExit) as error:
                reply = _lost(error)
    finally:
        with suppress(Exception):
            if env is not None:
                env.close()


def _lost(error: BaseException) -> Lost:
    if isinstance(error, InputError):
        return Lost(f"cannot be used: {error}".removesuffix("."), False)
    return Lost(f"raised {describe_exception(error)}", False)


def _seed_globals(seed: int) -> None:
    """Then an episode does not depend on which worker plays it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _traits(env: Env) -> Traits:
    def text(name: str) -> str | None:
        return value if isinstance(value := getattr(env, name, None), str) else None

    actions: ActionKind = "gui" if text("actions") == "gui" else "text"
    return Traits(actions, text("guidance"), text("pattern"), callable(getattr(env, "score", None)))


def _answer(env: Any, request: Reset | Step | Finish) -> Seen:
    match request:
        case Reset():
            return _checked(env.reset(copy.deepcopy(request.task), request.seed), "reset")
        case Step():
            return _checked(env.step(request.action), "step")
        case Finish():
            return Seen(reward=_reward(env.score()))


def _checked(observation: Any, method: str) -> Seen:
    if isinstance(observation, str):
        observation = Observation(observation)
    if not isinstance(observation, Observation):
        raise InputError(f"{method} returned {excerpt(observation)}. Return a steadyrl.Observation.")
    if not (isinstance(observation.text, str) and isinstance(observation.goal, str | None)):
        raise InputError(f"{method} gave {excerpt(observation)}, whose text and goal should be strings.")
    try:
        pictures = [to_picture(image) for image in listed(observation.image)]
    except ValueError as error:
        raise InputError(f"in what {method} returned, {error}.") from None
    names = observation.milestones
    return Seen(
        text=observation.text,
        images=tuple(replace(one, source=one.content()) for one in pictures),  # a file may be overwritten
        goal=observation.goal,
        reward=_reward(observation.reward),
        done=bool(observation.done),
        milestones=(names,) if isinstance(names, str) else tuple(map(str, names)),
        unparseable=bool(observation.unparseable),
    )


def _reward(value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) and math.isfinite(value) and abs(value) <= MAX_REWARD:
            return float(value)
    raise InputError(f"it gave the reward {excerpt(value)}. Give a finite number, or None.")
