"""Gathers one step's scored groups, refilling those that dynamic sampling drops."""

from collections import Counter
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Literal

from steadyrl.core.episodes import Group
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe
from steadyrl.core.seeds import training_stream
from steadyrl.sampling.sampler import Sampler
from steadyrl.tasks.order import Cursor, TaskOrder
from steadyrl.training.setup import Setup

Verdict = Literal["mixed", "all_right", "all_wrong", "all_equal", "unscored"]


@dataclass(frozen=True)
class Collected:
    sampled: tuple[Group, ...]
    verdicts: tuple[Verdict, ...]  # one for each sampled group
    kept: tuple[Group, ...]
    rounds: int
    cursor: Cursor
    was_ahead: bool = False  # its first round was sampled with the weights of one step before


def judge(group: Group, recipe: Recipe) -> Verdict:
    """By whether the task's own rewards differ, before any length penalty, and never by their mean."""
    name = recipe.algorithm.filter_reward
    scored = [episode for episode in group.episodes if episode.reward is not None]
    values = [episode.reward if name is None else episode.rewards.get(name) for episode in scored]
    if not (distinct := {value for value in values if value is not None}):
        return "unscored"
    if len(distinct) > 1:
        return "mixed"
    (value,) = distinct
    return "all_wrong" if value <= 0 else "all_right" if value >= (1 if name else recipe.full_marks) else "all_equal"


class Collector:
    def __init__(self, setup: Setup, notify: Notify) -> None:
        self._setup, self._notify = setup, notify
        self._ahead: dict[int, AsyncResult[list[Group]]] = {}  # by step
        self._order = TaskOrder(len(setup.tasks), setup.recipe.data.shuffle, setup.recipe.run.seed)

    def wait(self) -> None:
        """Until the sampler and the environments are free."""
        for ahead in self._ahead.values():
            ahead.wait()

    def collect(self, sampler: Sampler, step: int, cursor: Cursor) -> Collected:
        """Changes nothing, so it can be abandoned at any moment and done again."""
        setup, recipe, plan = self._setup, self._setup.recipe, self._setup.plan
        sampled: list[Group] = []
        verdicts: list[Verdict] = []
        kept: list[Group] = []
        held: set[int] = set()
        rounds, ahead = 0, self._ahead.pop(step, None)
        while needed := min(plan.prompts_per_step - len(kept), plan.max_prompts_per_step - len(sampled)):
            positions, cursor = self._order.take(cursor, needed, held)
            held.update(positions)
            groups = ahead.get() if ahead and not rounds else self._roll_out(sampler, positions, step)
            for group in setup.scorer.score(groups, step - 1, plan.steps):
                sampled.append(group)
                verdicts.append(judge(group, recipe))
                if verdicts[-1] == "mixed" or not recipe.algorithm.dynamic_sampling:
                    kept.append(group)
            rounds += 1
        self._explain(step, len(kept), Counter(verdicts))
        if recipe.vllm and recipe.vllm.sample_ahead and step < plan.steps:
            # Its rewards wait for the main thread, which some of them need. A pool's thread never delays the exit.
            positions, pool = self._order.take(cursor, plan.prompts_per_step)[0], ThreadPool(1)
            self._ahead = {step + 1: pool.apply_async(self._roll_out, (sampler, positions, step + 1))}
            pool.close()
        return Collected(tuple(sampled), tuple(verdicts), tuple(kept), rounds, cursor, ahead is not None)

    def _roll_out(self, sampler: Sampler, positions: list[int], step: int) -> list[Group]:
        setup, recipe = self._setup, self._setup.recipe
        return setup.rollouts.roll_out(
            sampler,
            [setup.tasks[position] for position in positions],
            setup.plan.group_size,
            recipe.sampling,
            stream=training_stream(recipe.run.seed, step),
            with_greedy=recipe.algorithm.baseline == "greedy",
        )

    def _explain(self, step: int, kept: int, counts: Counter[Verdict]) -> None:
        plan = self._setup.plan
        wanted = self._setup.recipe.algorithm.filter_reward or "a reward"
        if counts["unscored"] == counts.total():
            message = f"Step {step}: no rollout got {wanted}, so nothing is learned."
            self._notify(Finding("nothing-scored", "warning", message, "Look at the rewards in the run's episodes."))
        elif kept < plan.prompts_per_step:
            del counts["mixed"]
            reasons = ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in counts.most_common())
            message = (
                f"Step {step}: dynamic sampling used its budget of {plan.max_prompts_per_step} prompts, and trains on "
                f"{kept} of {plan.prompts_per_step} groups. Dropped: {reasons}."
            )
            fix = "Raise batch.group_size or batch.max_prompts_per_step, or add tasks that the model sometimes solves."
            self._notify(Finding("sampling-budget", "warning", message, fix))
