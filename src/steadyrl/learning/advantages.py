"""From rewards to advantages, over a whole step and before any split into updates or passes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from steadyrl.core.algorithm import Algorithm
from steadyrl.core.episodes import Episode, Group
from steadyrl.learning.samples import RolloutSamples, make_samples


@dataclass(frozen=True)
class Rollout:
    """An episode with what the learner makes of it. An advantage of None keeps it out of the loss altogether."""

    episode: Episode
    advantage: float | None

    def samples(self, number: int) -> RolloutSamples:
        """A reward is for the whole episode, so each of its tokens gets the same advantage."""
        if self.advantage is None:
            return ()
        return make_samples(number, self.episode.turns, [self.advantage] * self.episode.sampled_tokens)


def overlong_penalty(tokens: int, max_tokens: int, buffer_tokens: int, factor: float) -> float:
    """DAPO's soft penalty: 0 until the last `buffer_tokens`, then falling in a line to -factor."""
    return min(0.0, -factor * (tokens - (max_tokens - buffer_tokens)) / buffer_tokens) if factor else 0.0


def estimate_advantages(
    groups: Sequence[Group], algorithm: Algorithm, max_new_tokens: int, overlong_buffer_tokens: int
) -> list[Rollout]:
    def shaped(episode: Episode | None) -> float | None:
        if episode is None or episode.reward is None:
            return None
        longest = max(len(turn.sampled_ids) for turn in episode.turns)  # max_new_tokens bounds each turn
        return episode.reward + overlong_penalty(
            longest, max_new_tokens, overlong_buffer_tokens, algorithm.overlong_penalty
        )

    rewards = [[shaped(episode) for episode in group.episodes] for group in groups]
    batch = _Spread.of([reward for row in rewards for reward in row])
    rollouts = []
    for group, row in zip(groups, rewards, strict=True):
        own = _Spread.of(row)
        for episode, reward in zip(group.episodes, row, strict=True):
            advantage = None
            if reward is not None and not (algorithm.mask_truncated and episode.truncated):
                advantage = _advantage(reward, own, batch, shaped(group.greedy), algorithm)
            rollouts.append(Rollout(episode, advantage))
    return rollouts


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
