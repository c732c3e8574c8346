"""Scores the first groups while later ones are still being sampled, with the rewards that allow it."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from steadyrl.core.concurrency import on_main_thread, on_new_thread
from steadyrl.core.episodes import Group
from steadyrl.tasks.rewards.records import Failure, Score
from steadyrl.tasks.rewards.scorer import Scorer, StartedReward

EarlyScores = dict[str, list[Score] | Failure]  # by the reward's name


async def score_early(
    scorer: Scorer, groups: Sequence[asyncio.Task[Group]], steps_done: int, total_steps: int
) -> EarlyScores:
    """What one call with all groups would give: a reward meets them in order, so timing cannot change its results."""

    async def scores_of(reward: StartedReward) -> list[Score] | Failure:
        scores: list[Score] = []
        waiting = groups
        while waiting:
            await waiting[0]
            finished = [group.result() for group in takewhile(asyncio.Task.done, waiting)]
            waiting = waiting[len(finished) :]
            call = scorer.make_call(finished, steps_done, total_steps)
            if call is None:
                continue
            on_its_thread = on_main_thread if reward.runner.needs_main_thread else on_new_thread
            result = await on_its_thread(reward.score, replace(call, seed=None) if scores else call)
            if isinstance(result, Failure):
                index = result.sample_index
                return result if index is None else replace(result, sample_index=len(scores) + index)
            scores += result
        return scores

    rewards = {reward.spec.name: reward for reward in scorer.rewards if reward.overlaps}
    return dict(zip(rewards, await asyncio.gather(*map(scores_of, rewards.values())), strict=True))
