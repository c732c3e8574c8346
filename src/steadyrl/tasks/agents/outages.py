"""Takes a failing machine of `env.instances` out of use, and tries it again with back-off until it works."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from steadyrl.core.agent import EnvSpec
from steadyrl.core.concurrency import Background
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding
from steadyrl.core.text import excerpt, without_secrets
from steadyrl.tasks.isolation import WorkerFailure

FIRST_WAIT_SECONDS, WAIT_FACTOR, MAX_WAIT_SECONDS = 0.25, 1.5, 10.0


class Outages:
    def __init__(self, spec: EnvSpec, probe: Callable[[int], Awaitable[bool]]) -> None:
        self._spec, self._probe = spec, probe
        self._failures: Counter[int] = Counter()  # in a row
        self._down_since: dict[int, float] = {}
        self._recoveries: dict[int, Background[None]] = {}  # they outlive a round, as a machine's restart may
        self._cause = ""
        self.news: deque[Finding] = deque()

    def is_down(self, slot: int) -> bool:
        return slot in self._down_since

    def note_success(self, slot: int) -> None:
        del self._failures[slot]

    async def note_failure(self, slot: int, failure: WorkerFailure, is_episodes_fault: bool) -> bool:
        """Returns whether the machine is down."""
        self._failures[slot] = 1 if is_episodes_fault else self._failures[slot] + 1
        is_dead = not await self._probe(slot)
        self._cause = f"{self._name(slot)} {failure.what}."
        if is_dead or self._failures[slot] > 1:
            self._down_since[slot] = time.monotonic()
            self._recoveries[slot] = Background(self._recover(slot))
            self.news.append(Finding("instance-down", "warning", f"{self._cause} It is set aside until it answers."))
        elif not is_episodes_fault:
            self.news.append(Finding("episode-replayed", "note", f"{self._cause} Its episode is played again."))
        return is_dead

    def raise_if_hopeless(self) -> None:
        since = list(self._down_since.values())
        if (
            since
            and len(since) == len(self._spec.instances)
            and time.monotonic() > max(since) + self._spec.outage_seconds
        ):
            raise RunError(
                f"No machine of env.instances has answered for {self._spec.outage_seconds:g} s. {self._cause} "
                "Bring one back, or raise env.outage_seconds."
            )

    def close(self) -> None:
        for recovery in self._recoveries.values():
            recovery.cancel()

    async def _recover(self, slot: int) -> None:
        while True:
            wait_seconds = FIRST_WAIT_SECONDS * WAIT_FACTOR ** min(self._failures[slot] - 1, 20)
            await asyncio.sleep(min(wait_seconds, MAX_WAIT_SECONDS))
            if await self._probe(slot):
                break
            self._failures[slot] += 1
        del self._down_since[slot]
        self.news.append(Finding("instance-back", "note", f"{self._name(slot)} answers again."))

    def _name(self, slot: int) -> str:
        return without_secrets(f"The instance {excerpt(self._spec.instances[slot], 200)}")
