import math

import pytest

from steadyrl.core.algorithm import Algorithm
from steadyrl.core.episodes import Episode, Group, Prompt, Turn
from steadyrl.learning.advantages import estimate_advantages, overlong_penalty


def episode(reward, tokens=1, stop_reason="stop"):
    return Episode((Turn(Prompt("", (3,)), (4,) * tokens, (0.0,) * tokens, stop_reason),), "", reward)


def advantages(*groups, greedy=None, **options):
    made = [
        Group(None, tuple(one if isinstance(one, Episode) else episode(one) for one in group), episode(greedy))
        for group in groups
    ]
    return [rollout.advantage for rollout in estimate_advantages(made, Algorithm(**options), 10, 4)]


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("grpo", [a / (math.sqrt(1 / 3) + 1e-4) for a in (2 / 3, -1 / 3, -1 / 3)] + [0, 0, 0]),
        ("dr-grpo", [2 / 3, -1 / 3, -1 / 3, 0, 0, 0]),
        ("rloo", [1, -0.5, -0.5, 0, 0, 0]),
        ("reinforce++", [(r - 2 / 3) / (math.sqrt(4 / 15) + 1e-4) for r in (1, 0, 0, 1, 1, 1)]),
        ("remax", [0.75, -0.25, -0.25, 0.75, 0.75, 0.75]),
    ],
)
def test_worked_examples(preset, expected):
    assert advantages([1.0, 0.0, 0.0], [1.0, 1.0, 1.0], greedy=0.25, preset=preset) == pytest.approx(expected)


@pytest.mark.parametrize("preset", ["grpo", "rloo", "reinforce++"])
@pytest.mark.parametrize(("reward", "count"), [(0.35, 8), (0.1, 3), (1e9 + 0.1, 7)])
def test_equal_rewards_give_exactly_zero(preset, reward, count):
    assert advantages([reward] * count, preset=preset) == [0.0] * count


@pytest.mark.parametrize("odd_one", [0.35 + 1e-12, 0.36, 1e6])
def test_nearly_equal_rewards_stay_bounded(odd_one):
    assert 0 < max(advantages([0.35] * 7 + [odd_one])) <= 7 / math.sqrt(8)


def test_an_unscored_rollout_is_left_out_of_the_baseline():
    assert advantages([1.0, None, 0.0], scaling="none") == [0.5, None, -0.5]
    assert advantages([None, None], [None, 1.0], preset="rloo") == [None, None, None, 0.0]
    assert advantages([1.0, 0.0], greedy=None, preset="remax") == [None, None]


def test_no_spread_never_inflates_an_advantage():
    assert advantages([1.0, 1.0], baseline="none") == [1.0, 1.0]


def test_the_overlong_penalty_is_the_papers():
    penalties = [overlong_penalty(tokens, 20480, 4096, 1.0) for tokens in (100, 16384, 18432, 20480)]
    assert penalties == [0, 0, -0.5, -1]
    assert advantages([episode(1.0, 6), episode(1.0, 8)], preset="dapo", scaling="none") == [0.25, -0.25]


def test_a_masked_truncation_leaves_the_loss_but_not_the_baseline():
    group = [episode(1.0), episode(0.0, 10, "length")]
    assert advantages(group, scaling="none", mask_truncated=True) == [0.5, None]
    assert advantages(group, scaling="none") == [0.5, -0.5]
