"""Hands a round's episodes the pool's workers, one each, and holds back those whose machine is down."""

import asyncio

from steadyrl.core.concurrency import on_main_thread
from steadyrl.core.findings import Notify
from steadyrl.tasks.agents.episode_state import EpisodeState
from steadyrl.tasks.agents.pool import EnvPool

MAX_ATTEMPTS = 5
_POLL_SECONDS = 0.05


class Slots:
    def __init__(self, pool: EnvPool, count: int) -> None:
        self._pool = pool
        self._free: asyncio.Queue[int] = asyncio.Queue()
        self._away: set[int] = set()
        for slot in range(count):
            self._put(slot)

    async def take(self) -> int:
        return await self._free.get()

    async def give_back(self, slot: int, state: EpisodeState) -> bool:
        """Returns whether the episode is to be played again, since its failure may have been the machine's."""
        outages, failure, plays_again = self._pool.outages, state.failure, False
        if failure is None:
            outages.note_success(slot)
        elif self._pool.spec.instances:
            is_dead = await outages.note_failure(slot, failure)
            if is_dead:
                state.fail(failure)  # and not with the reward for a failure that the policy causes
            could_go_better = is_dead or (state.ending == "env_failed" and not failure.timed_out)
            plays_again = could_go_better and state.attempts < MAX_ATTEMPTS
        self._put(slot)
        return plays_again

    async def watch(self, notify: Notify) -> None:
        """Until it is cancelled."""
        outages = self._pool.outages
        while True:
            await self.report(notify)
            for slot in sorted(self._away):
                self._put(slot)
            outages.raise_if_hopeless()
            await asyncio.sleep(_POLL_SECONDS)

    async def report(self, notify: Notify) -> None:
        while self._pool.outages.news:
            await asyncio.shield(on_main_thread(notify, self._pool.outages.news.popleft()))

    def _put(self, slot: int) -> None:
        if self._pool.outages.is_down(slot):
            self._away.add(slot)
        else:
            self._away.discard(slot)
            self._free.put_nowait(slot)
