"""Per-turn credit, against worked formulas."""

import statistics

import pytest

from steadyrl import Observation
from steadyrl.core.algorithm import Algorithm
from steadyrl.learning.advantages import estimate_advantages
from steadyrl.rollout.dynamic_sampling import judge_group
from steadyrl.training.records import episode_records
from tests.support.envs import stage


class Ledger:
    """A reply is `reward room`: what this turn earns, and what is seen next."""

    def reset(self, task, seed):
        return "hall"

    def step(self, reply):
        reward, room = reply.split()
        return Observation(room, reward=float(reward), done=room == "out")


def credited(episodes, env=None, rewards=(), **algorithm):
    replies = [lambda row, turn=turn: episodes[row][turn] for turn in range(max(map(len, episodes)))]
    with stage({"name": Ledger, **(env or {})}, algorithm=algorithm, rewards=list(rewards)) as on:
        on.play(*replies, group_size=len(episodes))
    weight = on.setup.recipe.env.weight
    return estimate_advantages([on.group], Algorithm(**algorithm), 256, 0, weight), on


MIRRORED = [["1 a", "0 b", "-1 out"], ["-1 a", "0 b", "1 out"]]


def test_returns_tell_apart_what_equal_totals_hide():
    (first, second), on = credited(MIRRORED, credit="return", gamma=0.5, scaling="none")
    assert first.turn_advantages == (0.75, -0.5, -1) and second.turn_advantages == (-0.75, 0.5, 1)
    (sample,) = first.samples(0)
    assert sample.advantages == (0.75,) * 4 + (-0.5,) * 4 + (-1,) * 7
    assert judge_group(on.group, on.setup.recipe) == "mixed"
    record = next(episode_records(1, [on.group], [first]))
    assert [one["reward"] for one in record["play"]["exchanges"]] == [1, 0, -1]
    assert [one["advantage"] for one in record["turns"]] == [0.75, -0.5, -1]


def test_a_reward_that_comes_a_turn_later_is_a_signal_for_dynamic_sampling():
    _, on = credited([["1 a", "0 b", "0 out"], ["0 a", "1 b", "0 out"]], credit="return")
    assert judge_group(on.group, on.setup.recipe) == "mixed"


def test_with_one_reward_at_the_end_returns_are_grpo():
    rollouts, _ = credited([["0 a", "1 out"], ["0 out"], ["0 a", "0 b", "3 out"]], credit="return")
    assert all(set(one.turn_advantages) == {one.advantage} for one in rollouts)


def test_gigpo_compares_the_turns_that_saw_the_same_observation():
    episodes = [["0 a", "1 out"], ["0 b", "0 a", "0 out"], ["0 hall", "1 out"]]
    rollouts, _ = credited(episodes, {"weight": 2}, [lambda completion: 1], preset="gigpo")

    def normalised(value, among):
        return (value - statistics.mean(among)) / (statistics.stdev(among) + 1e-4)

    won, lost = normalised(3, [3, 1, 3]), normalised(1, [3, 1, 3])
    in_hall, in_a = [0.95 * 3, 0.95**2, 0.95 * 3, 3], [3, 1]
    expected = [
        (won + normalised(0.95 * 3, in_hall), won + normalised(3, in_a)),
        (lost + normalised(0.95**2, in_hall), lost, lost + normalised(1, in_a)),
        (won + normalised(0.95 * 3, in_hall), won + normalised(3, in_hall)),
    ]
    assert [one.turn_advantages for one in rollouts] == [pytest.approx(row) for row in expected]
