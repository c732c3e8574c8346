"""What is logged about sampled episodes: a step's metrics, and the episodes themselves."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from steadyrl.core.episodes import Episode, Group
from steadyrl.learning.advantages import Rollout
from steadyrl.training.collection import Collected


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are known."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def reward_means(episodes: Sequence[Episode]) -> dict[str, float | None]:
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    return {name: mean(episode.rewards.get(name) for episode in episodes) for name in names}


def sampling_metrics(collected: Collected) -> dict[str, float | None]:
    """Over all that was sampled, so that dynamic sampling does not flatter the reward."""
    episodes = [episode for group in collected.sampled for episode in group.episodes]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    tokens = sum(episode.sampled_tokens for episode in episodes)
    verdicts = collected.verdicts
    return {
        "reward": mean(rewards),
        "reward_std": statistics.pstdev(rewards) if rewards else None,
        **{f"rewards/{name}": value for name, value in reward_means(episodes).items()},
        "prompts": len(collected.sampled),
        "prompts_kept": len(collected.kept),
        "rollouts": len(episodes),
        "rollouts_unscored": len(episodes) - len(rewards),
        "greedy_rollouts": sum(group.greedy is not None for group in collected.sampled),
        "sampling_rounds": collected.rounds,
        "groups_all_right": verdicts.count("all_right"),
        "groups_all_wrong": verdicts.count("all_wrong"),
        "no_signal_share": 1 - verdicts.count("mixed") / len(verdicts),
        "completion_tokens": tokens,
        "completion_length": tokens / len(episodes),
        "truncated_share": mean(episode.truncated for episode in episodes),
        "entropy": -sum(sum(turn.logprobs) for episode in episodes for turn in episode.turns) / tokens,
    }


def episode_records(step: int, groups: Sequence[Group], rollouts: Sequence[Rollout] = ()) -> Iterator[dict[str, Any]]:
    advantages = {id(rollout.episode): rollout.advantage for rollout in rollouts}
    for group in groups:
        for sample, episode in enumerate(group.episodes):
            yield {
                "step": step,
                "task": group.task.index,
                "sample": sample,
                "prompt": episode.turns[0].prompt.text,
                "completion": episode.text,
                "outcome": episode.outcome,
                "reward": episode.reward,
                "rewards": dict(episode.rewards),
                "notes": dict(episode.notes),
                "advantage": advantages.get(id(episode)),
                "turns": [
                    {
                        "prompt_ids": turn.prompt.ids,
                        "sampled_ids": turn.sampled_ids,
                        "logprobs": [round(value, 6) for value in turn.logprobs],
                        "stop_reason": turn.stop_reason,
                    }
                    for turn in episode.turns
                ],
            }
