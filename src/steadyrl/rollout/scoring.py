"""Scores the first groups while later ones are still being sampled, with the rewards that allow it."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from steadyrl.core.concurrency import on_main_thread, on_new_thread
from steadyrl.core.episodes import Group
from steadyrl.tasks.rewards.records import Call, Failure, Scores
from steadyrl.tasks.rewards.retries import failures_in
from steadyrl.tasks.rewards.scorer import Scorer, StartedReward

EarlyScores = dict[str, Scores | Failure]  # by the reward's name


async def score_early(
    scorer: Scorer, groups: Sequence[asyncio.Task[Group]], steps_done: int, total_steps: int
) -> EarlyScores:
    """What one call with all groups would give: a reward meets them in order, so timing cannot change its results."""

    results: EarlyScores = {reward.spec.name: [] for reward in scorer.rewards if reward.overlaps}

    async def score_in_turn(rewards: Sequence[StartedReward], takes_several_groups: bool) -> None:
        waiting = groups
        while rewards and waiting:
            await waiting[0]
            ready = takewhile(asyncio.Task.done, waiting) if takes_several_groups else waiting[:1]
            finished = [group.result() for group in ready]
            waiting = waiting[len(finished) :]
            call = scorer.make_call(finished, steps_done, total_steps)
            for reward in rewards:
                results[reward.spec.name] = await _extended(results[reward.spec.name], reward, call)

    early = [reward for reward in scorer.rewards if reward.overlaps]
    # These may share state, such as `random`, so timing must not decide the order of their calls either.
    on_main = [reward for reward in early if reward.runner.needs_main_thread]
    apart = (score_in_turn([reward], takes_several_groups=True) for reward in early if reward not in on_main)
    await asyncio.gather(score_in_turn(on_main, takes_several_groups=False), *apart)
    return results


async def _extended(scores: Scores | Failure, reward: StartedReward, call: Call | None) -> Scores | Failure:
    stops_the_run = reward.spec.on_error == "stop" and failures_in(scores)
    if call is None or isinstance(scores, Failure) or stops_the_run:
        return scores
    on_its_thread = on_main_thread if reward.runner.needs_main_thread else on_new_thread
    result = await on_its_thread(reward.score, replace(call, seed=None) if scores else call)
    if not isinstance(result, Failure):
        return scores + result
    return result if result.sample_index is None else replace(result, sample_index=len(scores) + result.sample_index)
