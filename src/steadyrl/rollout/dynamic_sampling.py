"""Tells the groups that can teach something from those whose rewards are all alike."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from steadyrl.core.episodes import FAILED_ENDINGS, Episode, Group
from steadyrl.core.findings import Finding
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe
from steadyrl.learning.advantages import discounted_returns, normalized_rewards

GroupVerdict = Literal["mixed", "all_right", "all_wrong", "all_equal", "unscored"]


def judge_group(group: Group, recipe: Recipe) -> GroupVerdict:
    """By whether the task's own rewards differ, before any length penalty, and never by their mean."""
    name = recipe.algorithm.filter_reward
    scored = [episode for episode in group.episodes if episode.reward is not None]
    distinct = {named_reward(episode, name) for episode in scored} - {None}
    if len(distinct) != 1:
        return "mixed" if distinct else "unscored"
    parts_differ = recipe.algorithm.aggregation != "sum" and any(normalized_rewards(scored, recipe))
    if name is None and (parts_differ or _returns_differ(scored, recipe)):
        return "mixed"
    reward = distinct.pop() or 0.0
    if reward <= 0:
        return "all_wrong"
    return "all_right" if reward >= (1 if name else recipe.full_marks_given(scored[0].rewards)) else "all_equal"


def named_reward(episode: Episode, name: str | None) -> float | None:
    """The total, or one reward. The reward for a failure stands in for all of them."""
    return episode.reward if name is None or episode.ending in FAILED_ENDINGS else episode.rewards.get(name)


def _returns_differ(episodes: Sequence[Episode], recipe: Recipe) -> bool:
    """Under per-turn credit, equal totals still teach something if they were earned at different turns."""
    if recipe.algorithm.credit == "episode" or recipe.env is None:
        return False
    returns = [discounted_returns(one, one.reward, recipe.env.weight, recipe.algorithm.gamma) for one in episodes]
    turns = max(map(len, returns))
    return len({(*row, *row[-1:] * (turns - len(row))) for row in returns}) > 1


def explain_shortfall(
    step: int, kept_groups: int, verdicts: Sequence[GroupVerdict], recipe: Recipe, plan: Plan
) -> Finding | None:
    if set(verdicts) == {"unscored"} and recipe.teacher is None:
        message = f"Step {step}: no rollout got {recipe.algorithm.filter_reward or 'a reward'}, so nothing is learned."
        return Finding("nothing-scored", "warning", message, "Look at the rewards in the run's episodes.")
    if kept_groups >= plan.prompts_per_step:
        return None
    dropped = Counter(verdict for verdict in verdicts if verdict != "mixed")
    reasons = ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in dropped.most_common())
    message = (
        f"Step {step}: dynamic sampling used its budget of {plan.max_prompts_per_step} prompts, and trains on "
        f"{kept_groups} of {plan.prompts_per_step} groups. Dropped: {reasons}."
    )
    fix = "Raise batch.group_size or batch.max_prompts_per_step, or add tasks that the model sometimes solves."
    return Finding("sampling-budget", "warning", message, fix)
