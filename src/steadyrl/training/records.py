"""What is logged about sampled episodes: a step's metrics, and the episodes themselves."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from steadyrl.backends.backend import Backend
from steadyrl.core.episodes import Conversation, Ending, Episode, Group, Play, Task
from steadyrl.core.images import ImageRef
from steadyrl.core.text import without_secrets
from steadyrl.learning.advantages import Rollout
from steadyrl.learning.learner import UpdateMetrics
from steadyrl.model.merged_sequence import merge_turns
from steadyrl.training.sources import RolloutBatch


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are known."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def reward_means(episodes: Sequence[Episode]) -> dict[str, float | None]:
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    return {name: mean(episode.rewards.get(name) for episode in episodes) for name in names}


def step_metrics(step: int, batch: RolloutBatch, update: UpdateMetrics, backend: Backend) -> dict[str, float | None]:
    epoch = (batch.cursor.drawn - len(batch.cursor.waiting)) / backend.config.plan.tasks
    metrics = {"step": step, "epoch": epoch} | _sampling_metrics(batch) | asdict(update)
    for name in ("loss_scale", "overflows", "rerouted_share"):  # only float16 and mixtures of experts have these
        if metrics[name] is None:
            del metrics[name]
    recipe = backend.config.recipe
    if recipe.algorithm.kl_in_reward:
        metrics["kl"] = batch.credit.reference_kl
    if recipe.teacher:
        metrics["teacher_kl"] = batch.credit.teacher_kl
        metrics["no_signal_share"] = 0.0 if recipe.teacher.coef else metrics["no_signal_share"]
        metrics["rollouts_unscored"] = metrics["rollouts_unscored"] if recipe.reward_weights else 0
    if backend.config.vllm:
        return metrics | {"stale_steps": int(batch.was_ahead), "sync_seconds": backend.publish_seconds}
    del metrics["logprob_gap_mean"]
    return metrics


def _sampling_metrics(batch: RolloutBatch) -> dict[str, float | None]:
    """Over all that was sampled, so that dynamic sampling does not flatter the reward."""
    episodes = [episode for group in batch.sampled for episode in group.episodes]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    tokens = sum(episode.sampled_tokens for episode in episodes)
    total_logprob = sum(sum(turn.logprobs) for episode in episodes for turn in episode.turns)
    verdicts = batch.verdicts
    return {
        "reward": mean(rewards),
        "reward_std": statistics.pstdev(rewards) if rewards else None,
        **{f"rewards/{name}": value for name, value in reward_means(episodes).items()},
        "prompts": len(batch.sampled),
        "prompts_kept": batch.kept_groups,
        "rollouts": len(episodes),
        "rollouts_unscored": len(episodes) - len(rewards),
        "greedy_rollouts": sum(group.greedy is not None for group in batch.sampled),
        "sampling_rounds": batch.rounds,
        "groups_all_right": verdicts.count("all_right"),
        "groups_all_wrong": verdicts.count("all_wrong"),
        "no_signal_share": 1 - verdicts.count("mixed") / len(verdicts),
        "completion_tokens": tokens,
        "completion_length": tokens / len(episodes),
        "truncated_share": mean(episode.truncated for episode in episodes),
        "recomputed_tokens": batch.recomputed_tokens,
        "entropy": -total_logprob / tokens if tokens else None,
        **_agent_metrics([episode.play for episode in episodes if episode.play]),
    }


def _agent_metrics(plays: Sequence[Play]) -> dict[str, float | None]:
    if not plays:
        return {}
    return {
        "turns": mean(len(play.exchanges) for play in plays),
        "unparseable_share": mean(exchange.action is None for play in plays for exchange in play.exchanges),
        **{f"endings/{ending}": sum(play.ending == ending for play in plays) for ending in get_args(Ending)},
    }


def image_name(image: ImageRef) -> str:
    """A file is named by its path. Any other image is kept with the run, under its digest."""
    return str(image.source) if isinstance(image.source, Path) else f"images/{image.digest}.{image.format.lower()}"


def logged_images(groups: Sequence[Group]) -> dict[str, bytes]:
    turns = (turn for group in groups for episode in group.episodes for turn in episode.turns)
    shown = (image for turn in turns for image in turn.prompt.images)
    return {image_name(image): image.source for image in shown if isinstance(image.source, bytes)}


def episode_records(step: int, groups: Sequence[Group], rollouts: Sequence[Rollout] = ()) -> Iterator[dict[str, Any]]:
    learned = {id(rollout.episode): rollout for rollout in rollouts}
    for group in groups:
        for sample, episode in enumerate(group.episodes):
            record = _episode_record(learned.get(id(episode)) or Rollout(episode, None), group.task)
            yield {"step": step, "task": group.task.index, "sample": sample, **record}


def _conversations(episode: Episode, task: Task) -> list[dict[str, Any]]:
    """Thinking in tags is a part of the reply's text. Thinking in a channel is only in its message."""
    shown = episode.shown
    if episode.play is None:
        is_parsed = episode.message and episode.message["content"] == episode.text
        reply = episode.message if episode.message and is_parsed else {"role": "assistant", "content": episode.text}
        shown = (Conversation(task.messages, (reply,), task.images, task.tools),)
    return [vars(one) | {"images": list(map(image_name, one.images))} for one in shown]


def _episode_record(rollout: Rollout, task: Task) -> dict[str, Any]:
    episode = rollout.episode
    record: dict[str, Any] = {
        "prompt": episode.turns[0].prompt.text if episode.turns else None,
        "completion": episode.text,
        "outcome": episode.outcome,
        "reward": episode.reward,
        "rewards": dict(episode.rewards),
        "notes": dict(episode.notes),
        "advantage": rollout.advantage,
        "conversations": _conversations(episode, task),
    }
    turns: list[dict[str, Any]] = [
        {
            "prompt_ids": turn.prompt.ids,
            "images": [image_name(image) for image in turn.prompt.images],
            "sampled_ids": turn.sampled_ids,
            "logprobs": [round(value, 6) for value in turn.logprobs],
            "stop_reason": turn.stop_reason,
        }
        for turn in episode.turns
    ]
    terms = iter(rollout.token_terms or ())
    for turn in turns if rollout.token_terms else ():
        turn["teacher_advantages"] = [round(next(terms), 6) for _ in turn["sampled_ids"]]
    if episode.play is None:
        return record | {"turns": turns}
    for turn, advantage in zip(turns, rollout.turn_advantages or (), strict=False):
        turn["advantage"] = advantage
    # An environment may show the model a secret. The ids would spell it too, so they go with it.
    seen = "\n".join([*(one.turns[-1].prompt.text for one in merge_turns(episode.turns)), episode.text])
    if without_secrets(seen) != seen:
        turns = [turn | {"prompt_ids": [], "sampled_ids": [], "is_masked": True} for turn in turns]
    return _masked(record | {"play": asdict(episode.play)}) | {"turns": turns}  # type: ignore[no-any-return]


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_masked, value))
    return without_secrets(value) if isinstance(value, str) else value
