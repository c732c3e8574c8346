"""How the leader has every rank call a method of its worker, and how the answers and failures come back."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from steadyrl.cluster.team import Team
from steadyrl.cluster.worker import Worker
from steadyrl.core.errors import Interrupted, RunError, SteadyError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.results import RunResult
from steadyrl.core.signals import StopRequest, signals_held

T = TypeVar("T")
# `joint` work makes collective calls. A failure in any other leaves the team whole, and so able to save.
Kind = Literal["separate", "stoppable", "joint"]
LINGER_SECONDS = 1.0  # once one rank has left, torchrun ends the others, and the leader has yet to say why


@dataclass(frozen=True)
class Order:
    method: str
    arguments: tuple[Any, ...] | None  # None where this rank sits out
    kind: Kind


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: BaseException | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Dismissal:
    outcome: RunResult | BaseException


class Orders:
    """The leader's end."""

    def __init__(self, team: Team, notify: Notify) -> None:
        self.team, self.worker, self._notify = team, Worker(team), notify

    def all(self, method: Callable[..., T], *arguments: Any, kind: Kind = "separate") -> list[T]:
        return self.each(method, [arguments] * self.team.size, kind)

    def each(self, method: Callable[..., T], arguments: Sequence[tuple[Any, ...] | None], kind: Kind) -> list[T]:
        team, orders = self.team, [Order(method.__name__, own, kind) for own in arguments]
        with signals_held() as let_through:  # an exchange that is left halfway would confuse the next
            with team.together():
                team.scatter([None, *orders[1:]])
            own = _obey(team, self.worker, orders[0], let_through)
            with team.together():
                replies: list[Reply] = [own, *team.gather(None)[1:]]
        for finding in dict.fromkeys(finding for reply in replies for finding in reply.findings):
            self._notify(finding)
        if error := next((reply.error for reply in replies if reply.error), None):
            raise error
        return [reply.value for reply in replies]

    def dismiss(self, outcome: RunResult | BaseException) -> None:
        if isinstance(outcome, BaseException) and not isinstance(outcome, SteadyError | Interrupted):
            outcome = RunError(self.team.blame(outcome))
        with suppress(RunError), self.team.together():
            self.team.scatter([None, *[Dismissal(outcome)] * (self.team.size - 1)])
            self.team.pulse.stop()
            self.team.gather(None)


def follow(team: Team) -> RunResult:
    """Obey until dismissed, and end as the leader's run did."""
    worker, stop = Worker(team), StopRequest()
    with stop.listening():
        while True:
            with team.together():
                order: Order | Dismissal = team.scatter()
            if isinstance(order, Dismissal):
                break
            reply = _obey(team, worker, order, stop.stoppable)
            with team.together():
                team.gather(Reply(reply.value, reply.error and _for_the_leader(team, reply.error), reply.findings))
        team.pulse.stop()
        with team.together():
            team.gather(None)
        if isinstance(order.outcome, RunResult):
            return order.outcome
        time.sleep(LINGER_SECONDS)
        raise order.outcome


def _obey(team: Team, worker: Worker, order: Order, stoppable: Callable[[], Any]) -> Reply:
    value, error = None, None
    guards: dict[Kind, Callable[[], Any]] = {"joint": team.together, "stoppable": stoppable, "separate": nullcontext}
    try:
        with guards[order.kind]():
            value = None if order.arguments is None else getattr(worker, order.method)(*order.arguments)
    except (Exception, Interrupted, CheckpointException) as raised:
        if team.pulse.failure:
            raise
        error = raised
    findings, worker.findings[:] = tuple(worker.findings), []
    return Reply(value, error, findings)


def _for_the_leader(team: Team, error: BaseException) -> BaseException:
    """Another library's error may not survive pickling."""
    if isinstance(error, Interrupted):
        return error
    if isinstance(error, SteadyError):
        return type(error)(team.blame(error))
    return RunError(team.blame(error))
