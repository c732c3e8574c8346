"""Scores a policy on held-out tasks."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from steadyrl.core.episodes import Episode, Group, Task, text_of
from steadyrl.core.results import Evaluation, Example
from steadyrl.inference.engine import Engine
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
    pass_reward = recipe.full_marks if recipe.eval.pass_reward is None else recipe.eval.pass_reward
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
        unscored += samples - len(rewards)
        if rewards:
            task_means.append(statistics.fmean(rewards))
        for name, value in reward_means(group.episodes).items():
            if value is not None:
                named[name].append(value)
        for k in (k for k in ks if k <= len(rewards)):
            passes[k].append(pass_at_k(len(rewards), sum(reward >= pass_reward for reward in rewards), k))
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
        examples=_examples(first_groups),
        outcomes=dict(outcomes.most_common()),
    )
    return evaluation, first_groups[: recipe.run.logged_groups_per_step]


def _scored_groups(setup: Setup, engine: Engine, tasks: TaskSet, steps_done: int) -> Iterator[Group]:
    """The seeds are the same at every step, so two evaluations differ by the weights and not by luck."""
    recipe, samples = setup.recipe, setup.recipe.eval.samples_per_task
    remaining = islice(tasks, recipe.eval.max_tasks)
    while part := list(islice(remaining, max(1, ROLLOUTS_AT_ONCE // samples))):
        request = RolloutRequest(part, samples, recipe.eval_sampling, (recipe.run.seed, "eval"), steps_done)
        yield from RolloutRound(setup.tools, setup.plan, engine, request).result()


def _examples(groups: Sequence[Group]) -> tuple[Example, ...]:
    return tuple(_example(group.task, group.episodes[0]) for group in groups[:EXAMPLES])


def _example(task: Task, episode: Episode) -> Example:
    play = episode.play
    if play is None:
        return Example(text_of(task.messages[-1]), episode.text, episode.reward)
    said = (text for exchange in play.exchanges for text in (exchange.reply.strip(), exchange.observation) if text)
    return Example(play.goal, " -> ".join(said), episode.reward)
