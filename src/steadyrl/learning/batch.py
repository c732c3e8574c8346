"""Fixes each token's weight in an update's loss, so that the loss is a plain sum however it is split into passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from steadyrl.core.algorithm import Algorithm
from steadyrl.core.episodes import Turn
from steadyrl.learning.advantages import Rollout


@dataclass(frozen=True)
class Row:
    key: tuple[int, int]  # its rollout in the step, and its turn in that rollout
    turn: Turn
    advantage: float
    token_weight: float


@dataclass(frozen=True)
class Batch:
    """One update. Rows that cannot move the gradient are left out of `rows`, but stay in the weights and `tokens`."""

    rows: tuple[Row, ...]
    tokens: int


def make_batch(rollouts: Sequence[Rollout], members: range, algorithm: Algorithm, max_new_tokens: int) -> Batch:
    counted = [
        (index, rollouts[index].episode, advantage)
        for index in members
        if (advantage := rollouts[index].advantage) is not None
    ]
    tokens = sum(episode.sampled_tokens for _, episode, _ in counted)
    rows = []
    for index, episode, advantage in counted:
        denominator = {
            "token": tokens,
            "sequence": len(counted) * episode.sampled_tokens,
            "constant": len(counted) * max_new_tokens,
            "sum": len(counted),
        }[algorithm.averaging]
        if advantage or algorithm.kl_coef or algorithm.entropy_coef:
            rows += [Row((index, at), turn, advantage, 1 / denominator) for at, turn in enumerate(episode.turns)]
    return Batch(tuple(rows), tokens)
