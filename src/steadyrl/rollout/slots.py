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
        self._pool, self._all = pool, set(range(count))
        self._free: asyncio.Queue[int] = asyncio.Queue()
        self._away: set[int] = set()
        for slot in range(count):
            self._put(slot)

    async def take(self, state: EpisodeState) -> int:
        """Not one on which the episode has failed, while there is any other."""
        tried = {slot for slot, _ in state.failed_attempts}
        slot = await self._free.get()
        while slot in tried and self._all - tried - self._away:
            self._free.put_nowait(slot)
            await asyncio.sleep(_POLL_SECONDS)
            slot = await self._free.get()
        return slot

    async def give_back(self, slot: int, state: EpisodeState) -> bool:
        """Returns whether the episode is to be played again, since its failure may have been the machine's."""
        outages, failure, turns = self._pool.outages, state.failure, state.turns_played
        if failure is None or not self._pool.spec.instances:
            outages.note_success(slot)
            self._put(slot)
            return False
        is_own_fault = turns > 0 and any(turns == earlier for _, earlier in state.failed_attempts)
        is_dead = await outages.note_failure(slot, failure, is_own_fault)
        self._put(slot)
        if is_own_fault:
            return False
        if turns or not is_dead:
            state.failed_attempts.append((slot, turns))
        state.fail(failure)  # and not with the reward for a failure that the policy causes
        return len(state.failed_attempts) < MAX_ATTEMPTS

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
