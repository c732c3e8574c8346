"""Scores a policy on held-out tasks."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from steadyrl.core.episodes import Group
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Recipe
from steadyrl.core.results import Evaluation, Example
from steadyrl.inference.engine import Engine
from steadyrl.rollout.dynamic_sampling import named_reward
from steadyrl.rollout.groups import RolloutRequest, RolloutRound
from steadyrl.tasks.dataset import TaskSet
from steadyrl.training.records import mean, reward_means
from steadyrl.training.setup import Setup

ROLLOUTS_AT_ONCE = 1024
EXAMPLES = 3


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def evaluate_policy(setup: Setup, engine: Engine, tasks: TaskSet, step: int | None) -> tuple[Evaluation, list[Group]]:
    """Also returns the first few groups, for the log."""
    recipe, samples = setup.recipe, setup.recipe.eval.samples_per_task
    pass_on = recipe.eval.pass_on
    pass_reward = _pass_reward(recipe, {})
    totals: list[float] = []
    ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
    task_means: list[float] = []
    named: dict[str, list[float]] = defaultdict(list)
    passes: dict[int, list[float]] = defaultdict(list)
    first_groups: list[Group] = []
    outcomes: Counter[str] = Counter()
    count = truncated = unscored = 0
    for group in _scored_groups(setup, engine, tasks, step or 0):
        count += 1
        if count <= max(EXAMPLES, recipe.run.logged_groups_per_step):
            first_groups.append(group)
        rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
        truncated += sum(episode.truncated for episode in group.episodes)
        outcomes.update(episode.outcome for episode in group.episodes)
        unscored += samples - len(rewards) if recipe.reward_weights else 0
        if rewards:
            task_means.append(statistics.fmean(rewards))
        for name, value in reward_means(group.episodes).items():
            if value is not None:
                named[name].append(value)
        totals += rewards
        passed = []
        for episode in group.episodes:
            judged = named_reward(episode, pass_on)
            if judged is not None:
                pass_reward = _pass_reward(recipe, episode.rewards) if episode.rewards else pass_reward
                passed.append(judged >= pass_reward)
        for k in (k for k in ks if k <= len(passed)):
            passes[k].append(pass_at_k(len(passed), sum(passed), k))
    if _cannot_pass(recipe, totals, pass_reward):
        message = (
            f"pass@k counts an answer whose total reaches {pass_reward:g}, the sum of the rewards' weights. "
            f"The best total was {max(totals):g}, so it is 0."
        )
        fix = "If no answer can reach that, name the reward that decides in eval.pass_on, or set eval.pass_reward."
        setup.notify(Finding("pass-out-of-reach", "warning", message, fix))
    evaluation = Evaluation(
        step=step,
        tasks=count,
        samples_per_task=samples,
        reward=mean(task_means),
        standard_error=statistics.stdev(task_means) / math.sqrt(len(task_means)) if len(task_means) > 1 else None,
        pass_at={k: statistics.fmean(shares) for k, shares in sorted(passes.items())},
        rewards={name: statistics.fmean(values) for name, values in named.items()},
        truncated_share=truncated / (count * samples),
        unscored=unscored,
        examples=tuple(Example.of(group.task, group.episodes[0]) for group in first_groups[:EXAMPLES]),
        outcomes=dict(outcomes.most_common()),
        lowest_reward=min(totals, default=None),
    )
    return evaluation, first_groups[: recipe.run.logged_groups_per_step]


def _scored_groups(setup: Setup, engine: Engine, tasks: TaskSet, steps_done: int) -> Iterator[Group]:
    """The seeds are the same at every step, so two evaluations differ by the weights and not by luck."""
    recipe, samples = setup.recipe, setup.recipe.eval.samples_per_task
    remaining = islice(tasks, recipe.eval.max_tasks)
    while part := list(islice(remaining, max(1, ROLLOUTS_AT_ONCE // samples))):
        request = RolloutRequest(part, samples, recipe.eval_sampling, (recipe.run.seed, "eval"), steps_done)
        yield from RolloutRound(setup.tools, setup.plan, engine, request).result()


def _pass_reward(recipe: Recipe, rewards: Mapping[str, float | None]) -> float:
    if recipe.eval.pass_reward is not None:
        return recipe.eval.pass_reward
    return 1 - 1e-9 if recipe.eval.pass_on else recipe.full_marks_given(rewards)


def _cannot_pass(recipe: Recipe, totals: list[float], full_marks: float) -> bool:
    """A single reward is suspected only if most answers have reached its best value."""
    best, is_chosen = max(totals, default=0.0), recipe.eval.pass_on or recipe.eval.pass_reward is not None
    is_suspect = len(recipe.reward_weights) > 1 or 2 * totals.count(best) > len(totals)
    return not is_chosen and 0 < best < full_marks and is_suspect
