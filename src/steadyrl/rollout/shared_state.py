"""Finds out whether a pool's workers act on one and the same thing, such as a single desktop, by replaying episodes."""

import asyncio
import math
import time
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
REPEATS = 6  # of a pair of replays; an environment that is merely random passes them all once in 4,000 times at most

_Replies = list[CheckedObservation | WorkerFailure]


def find_shared_state(pool: EnvPool, states: Sequence[EpisodeState], budget_seconds: float = math.inf) -> str | None:
    """Says what was found. Within a budget, an episode that goes alone as it went among others is passed."""
    usable = [state for state in states if not state.failure and len(state.trace) > 1]
    if pool.started_workers < 2 or not usable:
        return None
    for state in _affordable(usable, budget_seconds):
        other = next((one for one in usable if one.task.index != state.task.index), usable[-1])
        if Background(_is_disturbed(pool, state.trace, other.trace, is_thorough=math.isinf(budget_seconds))).result():
            return (
                f"The environment's workers share state, so episodes spoil each other's rewards. An episode of "
                f"{state.task.place} goes the same way each time that it runs alone, and otherwise beside another."
            )
    return None


def _affordable(states: Sequence[EpisodeState], budget_seconds: float) -> list[EpisodeState]:
    """The longest that fit, or else the quickest."""
    seconds = {state: sum(call.seconds for call in state.trace) for state in states}
    chosen = []
    for state in sorted(states, key=lambda one: -len(one.trace)):
        if seconds[state] <= budget_seconds:
            chosen.append(state)
            budget_seconds -= seconds[state]
    return chosen[:MAX_EPISODES] or [min(states, key=seconds.__getitem__)]


async def _is_disturbed(pool: EnvPool, trace: list[TracedCall], other: list[TracedCall], is_thorough: bool) -> bool:
    alone, _ = await _replay(pool, trace)
    if alone is None or (alone == [call.reply for call in trace] and not is_thorough):
        return False
    # Another's reset undoes what this episode has done, and its action adds to that.
    for disturbance in (other[:1], other[:2]):
        for _ in range(REPEATS):
            disturbed, pause_seconds = await _replay(pool, trace, disturbance)
            if disturbed in (None, alone):
                break
            paused, _ = await _replay(pool, trace, pause_seconds=pause_seconds)  # the delay alone may change things
            if paused != alone:
                return False
        else:
            return True
    return False


async def _replay(
    pool: EnvPool, trace: Sequence[TracedCall], disturbance: Sequence[TracedCall] = (), pause_seconds: float = 0.0
) -> tuple[_Replies | None, float]:
    """On the first worker, with the `disturbance` on the second between its calls, and the longest time that took.

    The replies are None if either worker fails.
    """
    replies: _Replies = []
    longest_seconds = 0.0
    for call in trace:
        started = time.monotonic()
        for other in disturbance if replies else ():
            if isinstance(await pool.call(1, other.request), WorkerFailure):
                return None, 0.0
        longest_seconds = max(longest_seconds, time.monotonic() - started)
        await asyncio.sleep(pause_seconds if replies else 0)
        replies.append(await pool.call(0, call.request))
        if isinstance(replies[-1], WorkerFailure):
            return None, 0.0
    return replies, longest_seconds
