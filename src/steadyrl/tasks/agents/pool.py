"""Keeps a recipe's environments running side by side, and replaces any that crashes or hangs."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import cloudpickle

from steadyrl.core.agent import EnvSpec
from steadyrl.core.concurrency import Background, on_new_thread
from steadyrl.core.episodes import Task
from steadyrl.core.errors import InputError, first_line
from steadyrl.core.recipe import FROM_PYTHON
from steadyrl.core.text import without_secrets
from steadyrl.tasks.agents.agent_state import AgentEpisodeState
from steadyrl.tasks.agents.episode_state import EpisodeState, choose_style
from steadyrl.tasks.agents.lookup import EnvSource
from steadyrl.tasks.agents.outages import Outages
from steadyrl.tasks.agents.requests import AgentRequest, CheckedObservation, EnvRequest, EnvTraits, ResetRequest
from steadyrl.tasks.agents.snapshot import Keeping
from steadyrl.tasks.agents.thread_random import random_by_thread
from steadyrl.tasks.agents.threaded import Threaded
from steadyrl.tasks.agents.tool_state import ToolEpisodeState, tools_for
from steadyrl.tasks.isolation import IMPORT_DEADLINE_SECONDS, Isolated, WorkerFailure

CLOSE_GRACE_SECONDS = 10.0  # a browser or a virtual machine takes a while to shut down
_NO_DEADLINE_SECONDS = 1e6  # an agent's time is watched between its calls of the model


class EnvPool:
    """A named environment is isolated by default. One handed over from Python is not, since it may share state."""

    def __init__(self, spec: EnvSpec, objects: Mapping[str, Any], shows_environments: bool = False) -> None:
        """If it `shows_environments`, rewards get each one as its episode left it."""
        self.spec, self.round_number = spec, 0
        self._workers: dict[int, Isolated | Threaded] = {}
        self._good_reset: ResetRequest | None = None
        self.outages = Outages(spec, self._probe)
        references = [reference for reference in (spec.name, spec.agent, *spec.tools) if reference]
        from_python = any(reference.startswith(FROM_PYTHON) for reference in references)
        if spec.name and spec.name.partition(":")[0] == "miniwob" and spec.isolate is False:
            raise InputError("env.isolate is false, but each MiniWoB browser needs a process of its own. Remove it.")
        self._is_isolated = bool(references or spec.mcp) and not from_python if spec.isolate is None else spec.isolate
        keeping: Keeping = "copy" if self._is_isolated or spec.instances else "object"
        factory, tools = _code(spec.name or spec.agent, objects), tuple(_code(one, objects) for one in spec.tools)
        self._source = EnvSource(spec, factory, tools, spec.args, keeping if shows_environments else "nothing", False)
        self._undo = ExitStack()
        try:
            if not self._is_isolated:
                self._undo.enter_context(random_by_thread())
            self.traits = Background(self._first_traits()).result()
        except BaseException:
            self.close()
            raise
        self.style = choose_style(spec, self.traits)

    @property
    def started_workers(self) -> int:
        return len(self._workers)

    def new_episode(self, task: Task, seed: int) -> EpisodeState:
        kind = AgentEpisodeState if self.spec.agent else ToolEpisodeState if self.spec.is_native else EpisodeState
        task = replace(task, tools=tools_for(task, self.traits)) if self.spec.is_native else task
        return kind(task, self.spec, self.style, seed, self.round_number)

    async def prepare(self, slot: int) -> WorkerFailure | None:
        """Starts the worker of that number, if it is not running."""
        if slot in self._workers and self._workers[slot].ready:
            return None
        traits = await self._start(slot, describes=False)
        return traits if isinstance(traits, WorkerFailure) else None

    async def call(self, slot: int, request: EnvRequest) -> CheckedObservation | WorkerFailure:
        """A reset also starts the worker."""
        failure = await self.prepare(slot) if isinstance(request, ResetRequest) else None
        if failure:
            return failure
        seconds = _NO_DEADLINE_SECONDS if isinstance(request, AgentRequest) else self.spec.timeout_seconds
        reply = await on_new_thread(_exchange, self._workers[slot], request, seconds)
        if isinstance(request, ResetRequest) and isinstance(reply, CheckedObservation):
            self._good_reset = request
        return cast(CheckedObservation | WorkerFailure, reply)

    async def stop(self, slot: int) -> None:
        if slot in self._workers:
            await on_new_thread(self._workers[slot].close, CLOSE_GRACE_SECONDS)

    def close(self) -> None:
        self.outages.close()
        for worker in self._workers.values():
            worker.hang_up()
        for worker in self._workers.values():
            worker.close(CLOSE_GRACE_SECONDS)
        self._undo.close()

    async def _first_traits(self) -> EnvTraits:
        """From the first instance that starts."""
        for slot in range(len(self.spec.instances) or 1):
            traits = await self._start(slot, describes=True)
            if isinstance(traits, EnvTraits):
                return traits
            cause = traits.what
        subject = f"agent ({self.spec.agent})" if self.spec.agent else f"environment ({self.spec.name or 'its tools'})"
        message = f"The {subject} {cause}"
        raise InputError(without_secrets(message if message.endswith("?") else f"{message}."))

    async def _probe(self, slot: int) -> bool:
        """Whether the instance can do a reset that has worked before."""
        reply = await (self.call(slot, self._good_reset) if self._good_reset else self.prepare(slot))
        return not isinstance(reply, WorkerFailure)

    async def _start(self, slot: int, describes: bool) -> EnvTraits | WorkerFailure:
        await self.stop(slot)
        own_args = self.spec.instances[slot] if self.spec.instances else {}
        source = replace(self._source, args=self.spec.args | own_args, describes=describes)
        greeting = _pickled(source) if self._is_isolated else source
        self._workers[slot] = Isolated("steadyrl.tasks.agents.worker") if self._is_isolated else Threaded()
        deadline_seconds = max(self.spec.timeout_seconds, IMPORT_DEADLINE_SECONDS)
        reply = await on_new_thread(_exchange, self._workers[slot], greeting, deadline_seconds)
        return cast(EnvTraits | WorkerFailure, reply)


def _pickled(source: EnvSource) -> bytes:
    try:
        return bytes(cloudpickle.dumps(source))
    except Exception as error:
        reason = first_line(error)
        raise InputError(f"env cannot be sent to another process ({reason}). Set env.isolate: false.") from None


def _exchange(worker: Isolated | Threaded, message: object, timeout_seconds: float) -> Any:
    worker.send(message, timeout_seconds)
    reply = worker.receive()
    if isinstance(reply, WorkerFailure):
        worker.close(CLOSE_GRACE_SECONDS)
    return reply


def _code(reference: str | None, objects: Mapping[str, Any]) -> Any:
    if reference and reference.startswith(FROM_PYTHON) and reference not in objects:
        raise InputError("This recipe's env came from Python. Pass it again, or name it as file.py:name.")
    return reference and objects.get(reference, reference)
