"""Finds out whether a pool's workers act on one and the same thing, such as a single desktop, by replaying episodes."""

import math
from collections.abc import Sequence

from steadyrl.core.concurrency import Background
from steadyrl.tasks.agents.episode_state import EpisodeState, TracedCall
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.agents.requests import CheckedObservation
from steadyrl.tasks.isolation import WorkerFailure

SHARED_STATE_FIX = (
    "Give each worker its own machine in env.instances, or set env.workers: 1. "
    "If the sharing is meant, set env.check_shared_state: false."
)
MAX_EPISODES = 3
REPEATS = 4  # an environment that is merely random would seldom repeat itself this often


def find_shared_state(pool: EnvPool, states: Sequence[EpisodeState], budget_seconds: float = math.inf) -> str | None:
    """Says what was found. Within a budget, an episode that goes alone as it went among others is passed."""
    usable = [state for state in states if not state.failure and len(state.trace) > 1]
    if pool.started_workers < 2:
        return None
    usable.sort(key=lambda state: -len(state.trace))
    tried = 0
    for state in usable:
        seconds = sum(call.seconds for call in state.trace)
        if tried == MAX_EPISODES or seconds > budget_seconds:
            continue
        tried, budget_seconds = tried + 1, budget_seconds - seconds
        other = next((one for one in usable if one.task.index != state.task.index), usable[-1])
        if Background(_is_disturbed(pool, state.trace, other.trace, is_thorough=math.isinf(budget_seconds))).result():
            return (
                f"The environment's workers share state, so episodes spoil each other's rewards. An episode of "
                f"{state.task.place} goes the same way each time that it runs alone, and otherwise beside another."
            )
    return None


async def _is_disturbed(pool: EnvPool, trace: list[TracedCall], other: list[TracedCall], is_thorough: bool) -> bool:
    alone = await _replay(pool, trace, ())
    if alone is None or (alone == [call.reply for call in trace] and not is_thorough):
        return False
    # Another's reset undoes what this episode has done, and its action adds to that.
    for disturbance in (other[:1], other[:2]):
        if await _replay(pool, trace, disturbance) not in (None, alone):
            repeats = [await _replay(pool, trace, ()) == alone for _ in range(REPEATS)]
            return all(repeats) and await _replay(pool, trace, disturbance) not in (None, alone)
    return False


async def _replay(
    pool: EnvPool, trace: Sequence[TracedCall], disturbance: Sequence[TracedCall]
) -> list[CheckedObservation | WorkerFailure] | None:
    """On the first worker, with the `disturbance` on the second after every call. None if either fails."""
    replies = []
    for call in trace:
        replies.append(await pool.call(0, call.request))
        if isinstance(replies[-1], WorkerFailure):
            return None
        for other in disturbance:
            if isinstance(await pool.call(1, other.request), WorkerFailure):
                return None
    return replies
