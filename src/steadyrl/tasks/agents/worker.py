"""Hosts one environment, in a process or a thread, and checks all that it returns."""

import asyncio
import copy
import inspect
import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import cloudpickle

from steadyrl.core.agent import ActionKind
from steadyrl.core.errors import InputError
from steadyrl.core.images import ImageRef
from steadyrl.core.text import excerpt
from steadyrl.tasks.agents.gui import Action
from steadyrl.tasks.agents.lookup import EnvSource, make_env
from steadyrl.tasks.agents.protocol import Env, Observation
from steadyrl.tasks.images import to_image_ref
from steadyrl.tasks.isolation import WorkerFailure
from steadyrl.tasks.placeholders import listed
from steadyrl.tasks.rewards.styles import MAX_REWARD
from steadyrl.tasks.user_code import describe_exception, seed_globals

_this_thread = threading.local()


@dataclass(frozen=True)
class ResetRequest:
    task: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class StepRequest:
    action: Action | str


@dataclass(frozen=True)
class ScoreRequest:
    """Asks for the environment's final score."""


EnvRequest = ResetRequest | StepRequest | ScoreRequest


@dataclass(frozen=True)
class EnvTraits:
    actions: ActionKind
    guidance: str | None
    pattern: str | None
    scores: bool


@dataclass(frozen=True)
class CheckedObservation:
    """An Observation, checked."""

    text: str = ""
    images: tuple[ImageRef, ...] = ()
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
            reply: EnvTraits | CheckedObservation | WorkerFailure = _traits(env)
        except (Exception, SystemExit) as error:
            reply = _failure(error)
        while True:
            trainer.send(reply)
            if env is None or isinstance(reply, WorkerFailure):
                return
            request = trainer.recv()
            if own_process and isinstance(request, ResetRequest):
                seed_globals(request.seed)  # then an episode does not depend on which worker plays it
            try:
                reply = _answer(env, request)
            except (Exception, SystemExit) as error:
                reply = _failure(error)
    finally:
        with suppress(Exception):
            if env is not None:
                _awaited(cast(Any, env).close())


def _awaited(result: Any) -> Any:
    """One event loop serves all of an environment's calls, since clients bind to theirs."""
    if not inspect.iscoroutine(result):
        return result
    if not hasattr(_this_thread, "runner"):
        _this_thread.runner = asyncio.Runner()
    return _this_thread.runner.run(result)


def _failure(error: BaseException) -> WorkerFailure:
    if isinstance(error, InputError):
        return WorkerFailure(f"cannot be used: {error}".removesuffix("."), False)
    return WorkerFailure(f"raised {describe_exception(error)}", False)


def _traits(env: Env) -> EnvTraits:
    def text(name: str) -> str | None:
        return _plain(value) if isinstance(value := getattr(env, name, None), str) else None

    actions: ActionKind = "gui" if text("actions") == "gui" else "text"
    return EnvTraits(actions, text("guidance"), text("pattern"), callable(getattr(env, "score", None)))


def _answer(env: Any, request: EnvRequest) -> CheckedObservation:
    match request:
        case ResetRequest():
            return _checked(_awaited(env.reset(copy.deepcopy(request.task), request.seed)), "reset")
        case StepRequest():
            return _checked(_awaited(env.step(request.action)), "step")
        case ScoreRequest():
            return CheckedObservation(reward=_reward(_awaited(env.score())))


def _checked(observation: Any, method: str) -> CheckedObservation:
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
        text=_plain(observation.text),
        images=tuple(replace(one, source=one.content()) for one in images),  # a file may be overwritten
        goal=observation.goal and _plain(observation.goal),
        reward=_reward(observation.reward),
        done=bool(observation.done),
        milestones=tuple(map(_plain, [names] if isinstance(names, str) else names)),
        unparseable=bool(observation.unparseable),
    )


def _plain(text: Any) -> str:
    """A subclass of str from the user's file could not be unpickled by the trainer."""
    return (text if isinstance(text, str) else str(text)).encode(errors="replace").decode()


def _reward(value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) and math.isfinite(value) and abs(value) <= MAX_REWARD:
            return float(value)
    raise InputError(f"it gave the reward {excerpt(value)}. Give a finite number, or None.")
