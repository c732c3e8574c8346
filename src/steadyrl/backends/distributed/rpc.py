"""How the leader has every rank call a method of its worker, and how the answers and failures come back."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from steadyrl.backends.distributed.process_group import ProcessGroup
from steadyrl.backends.distributed.worker import Worker
from steadyrl.core.errors import Interrupted, RunError, SteadyError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.signals import StopRequest, signals_held

T = TypeVar("T")
# `joint` work makes collective calls. A failure in any other leaves the group whole, and so able to save.
CallKind = Literal["separate", "stoppable", "joint"]
LINGER_SECONDS = 1.0  # once one rank has left, torchrun ends the others, and the leader has yet to say why


@dataclass(frozen=True)
class RpcCall:
    method: str
    arguments: tuple[Any, ...] | None  # None where this rank sits out
    kind: CallKind


@dataclass(frozen=True)
class RpcReply:
    value: Any = None
    error: BaseException | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Dismissal:
    outcome: object  # the leader's result, or its exception


class Rpc:
    """The leader's end."""

    def __init__(self, group: ProcessGroup, notify: Notify) -> None:
        self.group, self.worker, self._notify = group, Worker(group), notify

    def all(self, method: Callable[..., T], *arguments: Any, kind: CallKind = "separate") -> list[T]:
        return self.each(method, [arguments] * self.group.size, kind)

    def each(self, method: Callable[..., T], arguments: Sequence[tuple[Any, ...] | None], kind: CallKind) -> list[T]:
        group, calls = self.group, [RpcCall(method.__name__, own, kind) for own in arguments]
        with signals_held() as let_through:  # an exchange that is left halfway would confuse the next
            with group.together():
                group.scatter([None, *calls[1:]])
            own = _execute(group, self.worker, calls[0], let_through)
            with group.together():
                replies: list[RpcReply] = [own, *group.gather(None)[1:]]
        for finding in dict.fromkeys(finding for reply in replies for finding in reply.findings):
            self._notify(finding)
        for reply in replies:
            if reply.error:
                raise reply.error
        return [reply.value for reply in replies]

    @contextmanager
    def dismissing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.dismiss(error)
            failure = self.group.heartbeat.failure
            if isinstance(error, Interrupted) and failure:  # the launcher's signal was only a consequence
                raise RunError(f"{failure}\n{error}") from None
            raise

    def dismiss(self, outcome: object) -> None:
        if isinstance(outcome, BaseException) and not isinstance(outcome, SteadyError | Interrupted):
            outcome = RunError(self.group.blame(outcome))
        with suppress(RunError), self.group.together():
            self.group.scatter([None, *[Dismissal(outcome)] * (self.group.size - 1)])
            self.group.heartbeat.stop()
            self.group.gather(None)


def follow(group: ProcessGroup) -> Any:
    """Serve calls until dismissed, and end as the leader's run did."""
    worker, stop = Worker(group), StopRequest()
    with stop.listening():
        while True:
            with group.together():
                call: RpcCall | Dismissal = group.scatter()
            if isinstance(call, Dismissal):
                break
            reply = _execute(group, worker, call, stop.stoppable)
            with group.together():
                group.gather(RpcReply(reply.value, reply.error and _for_the_leader(group, reply.error), reply.findings))
        group.heartbeat.stop()
        with group.together():
            group.gather(None)
        if not isinstance(call.outcome, BaseException):
            return call.outcome
        time.sleep(LINGER_SECONDS)
        raise call.outcome


def _execute(group: ProcessGroup, worker: Worker, call: RpcCall, stoppable: Callable[[], Any]) -> RpcReply:
    value, error = None, None
    guards: dict[CallKind, Callable[[], Any]] = {
        "joint": group.together,
        "stoppable": stoppable,
        "separate": nullcontext,
    }
    try:
        with guards[call.kind]():
            value = None if call.arguments is None else getattr(worker, call.method)(*call.arguments)
    except (Exception, Interrupted, CheckpointException) as raised:
        if group.heartbeat.failure:
            raise
        error = raised
    findings, worker.findings[:] = tuple(worker.findings), []
    return RpcReply(value, error, findings)


def _for_the_leader(group: ProcessGroup, error: BaseException) -> BaseException:
    """Another library's error may not survive pickling."""
    if isinstance(error, Interrupted):
        return error
    if isinstance(error, SteadyError):
        return type(error)(group.blame(error))
    return RunError(group.blame(error))
