"""The loop of a process or a thread that hosts one environment, set of tools or agent."""

from contextlib import suppress
from typing import Any, Protocol

import cloudpickle

from steadyrl.core.errors import InputError
from steadyrl.tasks.agents.lookup import EnvSource, make_host
from steadyrl.tasks.agents.requests import AgentRequest, CheckedObservation, EnvTraits, ResetRequest
from steadyrl.tasks.agents.thread_random import own_generators
from steadyrl.tasks.isolation import WorkerFailure
from steadyrl.tasks.user_code import describe_exception, seed_globals


class Line(Protocol):
    def send(self, obj: Any) -> None: ...
    def recv(self) -> Any: ...


def serve(trainer: Line) -> None:
    """Ends at the first failure, since the environment's state is then unknown."""
    source: EnvSource | bytes = trainer.recv()
    seed = seed_globals if isinstance(source, bytes) else own_generators().seed
    host = None
    try:
        try:
            host = make_host(cloudpickle.loads(source) if isinstance(source, bytes) else source)
            reply: EnvTraits | CheckedObservation | WorkerFailure = host.traits()
        except (Exception, SystemExit) as error:
            reply = _failure(error)
        while True:
            trainer.send(reply)
            if host is None or isinstance(reply, WorkerFailure):
                return
            request = trainer.recv()
            if isinstance(request, ResetRequest | AgentRequest):
                seed(request.seed)  # then an episode does not depend on which worker plays it
            try:
                reply = host.answer(request)
            except (Exception, SystemExit) as error:
                reply = _failure(error)
    finally:
        with suppress(Exception):
            if host is not None:
                host.close()


def _failure(error: BaseException) -> WorkerFailure:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, InputError):
        return WorkerFailure(f"cannot be used: {error}".removesuffix("."), False)
    return WorkerFailure(f"raised {describe_exception(error)}", False)
