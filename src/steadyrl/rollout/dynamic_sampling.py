"""Tells the groups that can teach something from those whose rewards are all alike."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from steadyrl.core.episodes import Group
from steadyrl.core.findings import Finding
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe

GroupVerdict = Literal["mixed", "all_right", "all_wrong", "all_equal", "unscored"]


def judge_group(group: Group, recipe: Recipe) -> GroupVerdict:
    """By whether the task's own rewards differ, before any length penalty, and never by their mean."""
    name = recipe.algorithm.filter_reward
    scored = [episode for episode in group.episodes if episode.reward is not None]
    distinct = {episode.reward if name is None else episode.rewards.get(name) for episode in scored} - {None}
    if len(distinct) != 1:
        return "mixed" if distinct else "unscored"
    reward = distinct.pop() or 0.0
    if reward <= 0:
        return "all_wrong"
    return "all_right" if reward >= (1 if name else recipe.full_marks) else "all_equal"


def explain_shortfall(
    step: int, kept_groups: int, verdicts: Sequence[GroupVerdict], recipe: Recipe, plan: Plan
) -> Finding | None:
    if set(verdicts) == {"unscored"}:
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
