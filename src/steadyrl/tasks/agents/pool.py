"""Keeps a recipe's environments running side by side, and replaces any that crashes or hangs."""

from collections.abc import Mapping
from typing import Any, cast

import cloudpickle

from steadyrl.core.agent import EnvSpec
from steadyrl.core.concurrency import Background, on_new_thread
from steadyrl.core.episodes import Task
from steadyrl.core.errors import InputError, first_line
from steadyrl.core.recipe import FROM_PYTHON
from steadyrl.core.text import without_secrets
from steadyrl.tasks.agents.episode_state import EpisodeState, choose_style
from steadyrl.tasks.agents.lookup import Code, EnvSource
from steadyrl.tasks.agents.threaded import Threaded
from steadyrl.tasks.agents.worker import CheckedObservation, EnvRequest, EnvTraits, ResetRequest
from steadyrl.tasks.isolation import IMPORT_DEADLINE_SECONDS, Isolated, WorkerFailure

CLOSE_GRACE_SECONDS = 10.0  # a browser or a virtual machine takes a while to shut down


class EnvPool:
    """A named environment is isolated by default. One handed over from Python is not, since it may share state."""

    def __init__(self, spec: EnvSpec, objects: Mapping[str, Any]) -> None:
        self._spec = spec
        self._workers: dict[int, Isolated | Threaded] = {}
        source = EnvSource(
            spec.name and _code(spec.name, objects), tuple(_code(t, objects) for t in spec.tools), spec.args
        )
        from_python = any(map(callable, (source.factory, *source.tools)))
        self._source: EnvSource | bytes = source
        if spec.name and spec.name.partition(":")[0] == "miniwob" and spec.isolate is False:
            raise InputError("env.isolate is false, but each MiniWoB browser needs a process of its own. Remove it.")
        is_isolated = not from_python if spec.isolate is None else spec.isolate
        if is_isolated:
            try:
                self._source = cloudpickle.dumps(source)
            except Exception as error:
                reason = first_line(error)
                raise InputError(f"env cannot be sent to another process ({reason}). Set env.isolate: false.") from None
        try:
            traits = Background(self._start(0)).result()
            if isinstance(traits, WorkerFailure):
                message = f"The environment ({spec.name or 'env.tools'}) {traits.what}"
                raise InputError(without_secrets(message if message.endswith("?") else f"{message}."))
        except BaseException:
            self.close()
            raise
        self.traits, self.style = traits, choose_style(spec, traits)

    def new_episode(self, task: Task, seed: int) -> EpisodeState:
        return EpisodeState(task, self._spec, self.style, seed)

    async def call(self, slot: int, request: EnvRequest) -> CheckedObservation | WorkerFailure:
        """Asks the worker of that number. A reset starts it, if it is not running."""
        if isinstance(request, ResetRequest) and not (slot in self._workers and self._workers[slot].ready):
            traits = await self._start(slot)
            if isinstance(traits, WorkerFailure):
                return traits
        reply = await on_new_thread(_exchange, self._workers[slot], request, self._spec.timeout_seconds)
        return cast(CheckedObservation | WorkerFailure, reply)

    async def _start(self, slot: int) -> EnvTraits | WorkerFailure:
        if slot in self._workers:
            await on_new_thread(self._workers[slot].close, CLOSE_GRACE_SECONDS)
        is_isolated = isinstance(self._source, bytes)
        self._workers[slot] = Isolated("steadyrl.tasks.agents.worker") if is_isolated else Threaded()
        deadline_seconds = max(self._spec.timeout_seconds, IMPORT_DEADLINE_SECONDS)
        reply = await on_new_thread(_exchange, self._workers[slot], self._source, deadline_seconds)
        return cast(EnvTraits | WorkerFailure, reply)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.hang_up()
        for worker in self._workers.values():
            worker.close(CLOSE_GRACE_SECONDS)


def _exchange(worker: Isolated | Threaded, message: object, timeout_seconds: float) -> Any:
    worker.send(message, timeout_seconds)
    reply = worker.receive()
    if isinstance(reply, WorkerFailure):
        worker.close(CLOSE_GRACE_SECONDS)
    return reply


def _code(reference: str, objects: Mapping[str, Any]) -> Code:
    if reference.startswith(FROM_PYTHON) and reference not in objects:
        raise InputError("This recipe's env came from Python. Pass it again, or name it as file.py:name.")
    code: Code = objects.get(reference, reference)
    return code
