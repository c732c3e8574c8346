"""From rewards to advantages, over a whole step and before any split into updates or passes."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from steadyrl.core.algorithm import Algorithm
from steadyrl.core.episodes import FAILED_ENDINGS, Episode, Group
from steadyrl.core.recipe import Recipe
from steadyrl.learning.samples import RolloutSamples, make_samples


@dataclass(frozen=True)
class Rollout:
    """An episode with what the learner makes of it. An advantage of None keeps it out of the loss altogether."""

    episode: Episode
    advantage: float | None
    turn_advantages: tuple[float, ...] | None = None  # None where every turn has the episode's
    token_terms: tuple[float, ...] | None = None  # a teacher's, added at each sampled token

    def samples(self, number: int) -> RolloutSamples:
        if self.advantage is None:
            return ()
        turns = self.episode.turns
        by_turn = zip(turns, self.turn_advantages or [self.advantage] * len(turns), strict=True)
        by_token = [advantage for turn, advantage in by_turn for _ in turn.sampled_ids]
        if self.token_terms:
            by_token = [advantage + term for advantage, term in zip(by_token, self.token_terms, strict=True)]
        return make_samples(number, turns, by_token)


@dataclass(frozen=True)
class _Returns:
    """Of one group: for each episode, the discounted return from each turn on. Empty for an unscored one."""

    episodes: list[list[float]]
    greedy: list[float]


def overlong_penalty(tokens: int, max_tokens: int, buffer_tokens: int, factor: float) -> float:
    """DAPO's soft penalty: 0 until the last `buffer_tokens`, then falling in a line to -factor."""
    return min(0.0, -factor * (tokens - (max_tokens - buffer_tokens)) / buffer_tokens) if factor else 0.0


def normalized_rewards(group: Sequence[Episode], recipe: Recipe) -> list[float | None]:
    """GDPO (Liu et al., 2026): each reward is standardised within the group, and only then weighted and summed."""
    scored = [episode for episode in group if episode.reward is not None]
    played = [episode for episode in scored if episode.ending not in FAILED_ENDINGS]
    weights, epsilon = recipe.algorithm.components or recipe.reward_weights, recipe.algorithm.std_epsilon
    totals = dict.fromkeys(map(id, scored), 0.0)
    if len(played) < len(scored):  # a failure's reward has no parts, so the totals set it against the others
        spread, size = _Spread.of([one.reward for one in scored]), sum(map(abs, weights.values()))
        of_played = _Spread.of([one.reward for one in played]).mean
        for episode in scored:
            reward = episode.reward or 0.0 if episode.ending in FAILED_ENDINGS else of_played
            totals[id(episode)] = size * (reward - spread.mean) / (spread.std + epsilon)
    for name, weight in weights.items():
        values = [episode.rewards.get(name) for episode in played]
        spread = _Spread.of(values)
        for episode, value in zip(played, values, strict=True):
            if value is not None:
                totals[id(episode)] += weight * (value - spread.mean) / (spread.std + epsilon)
    return [totals.get(id(episode)) for episode in group]


def estimate_advantages(
    groups: Sequence[Group],
    algorithm: Algorithm,
    max_new_tokens: int,
    overlong_buffer_tokens: int,
    env_weight: float = 1.0,
    reward_of: Callable[[Episode], float | None] = attrgetter("reward"),
) -> list[Rollout]:
    def shaped(episode: Episode | None) -> float | None:
        reward = reward_of(episode) if episode else None
        if episode is None or reward is None:
            return None
        longest = max(len(turn.sampled_ids) for turn in episode.turns)  # max_new_tokens bounds each turn
        return reward + overlong_penalty(longest, max_new_tokens, overlong_buffer_tokens, algorithm.overlong_penalty)

    def returns_of(episode: Episode | None) -> list[float]:
        return discounted_returns(episode, shaped(episode), env_weight, algorithm.gamma)

    episodes = [episode for group in groups for episode in group.episodes]
    totals = [[shaped(episode) for episode in group.episodes] for group in groups]
    advantages = _compare(totals, [shaped(group.greedy) for group in groups], algorithm)
    rollouts = [
        Rollout(episode, None if algorithm.mask_truncated and episode.truncated else advantage)
        for episode, advantage in zip(episodes, advantages, strict=True)
    ]
    if algorithm.credit == "episode":
        return rollouts
    returns = [_Returns(list(map(returns_of, group.episodes)), returns_of(group.greedy)) for group in groups]
    if algorithm.credit == "return":
        by_turn = _against_the_same_turn(returns, algorithm)
    else:
        terms = (row for pair in zip(groups, returns, strict=True) for row in _against_the_same_state(*pair, algorithm))
        by_turn = [
            [(advantage or 0.0) + algorithm.turn_weight * term for term in row]
            for advantage, row in zip(advantages, terms, strict=True)
        ]
    return [replace(rollout, turn_advantages=tuple(row)) for rollout, row in zip(rollouts, by_turn, strict=True)]


def discounted_returns(episode: Episode | None, total: float | None, env_weight: float, gamma: float) -> list[float]:
    """The last turn gets whatever of the `total` no earlier turn has earned, such as the recipe's rewards."""
    if episode is None or total is None:
        return []
    exchanges = episode.play.exchanges[: len(episode.turns) - 1] if episode.play else ()
    earlier = [env_weight * exchange.reward for exchange in exchanges]
    returns = [round(total - sum(earlier), 12)]  # or rounding would tell equal returns apart
    for reward in reversed(earlier):
        returns.append(round(reward + gamma * returns[-1], 12))
    return returns[::-1]


def _compare(
    rewards: Sequence[Sequence[float | None]], greedy: Sequence[float | None], algorithm: Algorithm
) -> list[float | None]:
    """Takes a row of rewards for each group, and returns all of their advantages in one list."""
    batch = _Spread.of([reward for row in rewards for reward in row])
    advantages = []
    for row, of_greedy in zip(rewards, greedy, strict=True):
        own = _Spread.of(row)
        advantages += [None if one is None else _advantage(one, own, batch, of_greedy, algorithm) for one in row]
    return advantages


def _against_the_same_turn(groups: Sequence[_Returns], algorithm: Algorithm) -> list[list[float]]:
    """An episode that is over counts with its last return, so a single reward at the end gives plain GRPO."""

    def at(returns: list[float], turn: int) -> float | None:
        return returns[min(turn, len(returns) - 1)] if returns else None

    episodes = [returns for group in groups for returns in group.episodes]
    by_turn = [
        _compare(
            [[at(returns, turn) for returns in group.episodes] for group in groups],
            [at(group.greedy, turn) for group in groups],
            algorithm,
        )
        for turn in range(max(map(len, episodes), default=0))
    ]
    return [[one[number] or 0.0 for one in by_turn[: len(returns)]] for number, returns in enumerate(episodes)]


def _against_the_same_state(group: Group, returns: _Returns, algorithm: Algorithm) -> list[list[float]]:
    """GiGPO's term (Feng et al., 2025): a turn against those of its group that answered the same observation."""
    turns = []
    for episode, values in zip(group.episodes, returns.episodes, strict=True):
        states = [exchange.state for exchange in episode.play.exchanges] if episode.play else [""]
        turns.append(list(zip(states, values, strict=False)))
    by_state: dict[str, list[float]] = defaultdict(list)
    for state, value in (turn for row in turns for turn in row):
        by_state[state].append(value)
    spreads = {state: _Spread.of(values) for state, values in by_state.items()}

    def term(spread: _Spread, value: float) -> float:
        return (value - spread.mean) / (1 if algorithm.scaling == "none" else spread.std + algorithm.std_epsilon)

    return [[term(spreads[state], value) for state, value in row] for row in turns]


@dataclass(frozen=True)
class _Spread:
    count: int
    mean: float
    std: float

    @classmethod
    def of(cls, rewards: Sequence[float | None]) -> "_Spread":
        """The statistics module computes in exact fractions, so equal rewards give advantages of exactly 0."""
        known = [reward for reward in rewards if reward is not None]
        return cls(len(known), statistics.mean(known or [0.0]), statistics.stdev(known) if len(known) > 1 else 0.0)


def _advantage(reward: float, own: _Spread, batch: _Spread, greedy: float | None, algorithm: Algorithm) -> float | None:
    match algorithm.baseline:
        case "group":
            advantage = reward - own.mean
        case "leave-one-out":
            advantage = (reward - own.mean) * own.count / max(1, own.count - 1)
        case "batch":
            advantage = reward - batch.mean
        case "greedy":
            if greedy is None:
                return None
            advantage = reward - greedy
        case "none":
            advantage = reward
    std = {"group": own.std, "batch": batch.std, "none": 0.0}[algorithm.scaling]
    # With no spread there is nothing to scale by, and dividing by the epsilon alone would blow the advantage up.
    return advantage / (std + algorithm.std_epsilon) if std else advantage
