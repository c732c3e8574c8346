"""Turns as the learner takes them."""

from steadyrl.core.episodes import Episode
from steadyrl.learning.advantages import Rollout
from steadyrl.model.merged_sequence import merge_turns


def rollouts_of(turns, advantages):
    """Each turn as a rollout of its own."""
    pairs = enumerate(zip(turns, advantages, strict=True))
    return [Rollout(Episode((turn,), ""), advantage).samples(number) for number, (turn, advantage) in pairs]


def passes(policy, turns, per_pass):
    return policy.passes(merge_turns(turns), per_pass)
