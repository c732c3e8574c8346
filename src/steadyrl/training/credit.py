"""Fills in the advantages of a step's rollouts: from their rewards, their KL to the reference, and a teacher."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from steadyrl.backends.backend import Backend
from steadyrl.core.episodes import Episode, Group
from steadyrl.core.errors import RunError
from steadyrl.core.signals import signals_held
from steadyrl.learning.advantages import Rollout, estimate_advantages, normalized_rewards
from steadyrl.learning.losses import kl_estimate
from steadyrl.learning.micro_batches import Logprobs
from steadyrl.learning.samples import RolloutSamples, Sample, make_samples


@dataclass(frozen=True)
class Credit:
    rollouts: Sequence[Rollout]
    # Means over the sampled tokens, where the recipe has them.
    reference_kl: float | None = None
    teacher_kl: float | None = None


def assign_credit(groups: Sequence[Group], backend: Backend) -> Credit:
    recipe, algorithm = backend.config.recipe, backend.config.recipe.algorithm
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = {id(episode): reward for group in groups for episode, reward in _rewards(group, backend)}
    reference_kl = None
    if algorithm.kl_in_reward and algorithm.kl_coef:
        estimates = reference_kls(episodes, backend)
        reference_kl = _token_mean(estimates)
        for episode, kl in zip(episodes, estimates, strict=True):
            reward = rewards[id(episode)]
            rewards[id(episode)] = None if reward is None else reward - algorithm.kl_coef * sum(kl)

    env_weight = recipe.env.weight if recipe.env and recipe.learns_from_rewards else 0.0
    lengths = recipe.sampling.max_new_tokens, backend.config.plan.overlong_buffer_tokens
    rollouts = estimate_advantages(groups, algorithm, *lengths, env_weight, lambda episode: rewards[id(episode)])
    if recipe.teacher is None:
        return Credit(rollouts, reference_kl)
    gaps = teacher_gaps(episodes, backend)
    for number, (rollout, episode) in enumerate(zip(rollouts, episodes, strict=True)):
        is_left_out = episode.ending == "env_failed" or (algorithm.mask_truncated and episode.truncated)
        if episode.turns and not is_left_out:  # one that no reward could score learns from the teacher alone
            terms = tuple(-recipe.teacher.coef * gap for gap in gaps[number])
            rollouts[number] = replace(rollout, advantage=rollout.advantage or 0.0, token_terms=terms)
    return Credit(rollouts, reference_kl, _token_mean(gaps))


def _rewards(group: Group, backend: Backend) -> Iterator[tuple[Episode, float | None]]:
    recipe = backend.config.recipe
    episodes = [*group.episodes, *filter(None, [group.greedy])]
    if not recipe.learns_from_rewards:
        return ((one, 0.0 if one.turns and one.ending != "env_failed" else None) for one in episodes)
    if recipe.algorithm.aggregation == "sum":
        return ((one, one.reward) for one in episodes)
    return zip(episodes, normalized_rewards(episodes, recipe), strict=True)


def reference_kls(episodes: Sequence[Episode], backend: Backend) -> list[list[float]]:
    """For each episode, the estimate at each sampled token.

    The policy is scored again, and not taken from the sampler. Their rounding differs, and in a group with equal
    rewards the scaling would turn that into a whole advantage.
    """
    rollouts = as_samples(episodes)
    samples = [sample for rollout in rollouts for sample in rollout]
    own = backend.updater.logprobs(samples)
    with signals_held():  # the policy holds the reference's weights for now
        reference = backend.updater.reference_logprobs(samples)
    algorithm = backend.config.recipe.algorithm
    return _by_rollout(rollouts, {key: kl_estimate(reference[key] - own[key], algorithm) for key in own})


def teacher_gaps(episodes: Sequence[Episode], backend: Backend) -> list[list[float]]:
    """For each episode, the policy's log-prob less the teacher's at each sampled token.

    Top-k, top-p and min-p are left off. Where they leave one token, both would be sure of it and so seem to agree.
    """
    assert backend.teacher is not None
    rollouts = as_samples(episodes, keeps_filters=False)
    samples = [sample for rollout in rollouts for sample in rollout]
    is_filtered = any(turn.choices for episode in episodes for turn in episode.turns)
    own = backend.updater.logprobs(samples) if is_filtered or backend.config.vllm else _of_sampler(samples)
    theirs = backend.teacher.logprobs(samples)
    if not all(values.isfinite().all() for values in theirs.values()):
        raise RunError("The teacher's log-probs are not finite. Run it in bfloat16 or float32, or choose another.")
    return _by_rollout(rollouts, {key: own[key].cpu().double() - theirs[key].cpu().double() for key in own})


def as_samples(episodes: Sequence[Episode], keeps_filters: bool = True) -> list[RolloutSamples]:
    """To be scored by another model too, which chooses its own experts."""
    rollouts = []
    for number, episode in enumerate(episodes):
        turns = [replace(one, routes=None, choices=one.choices if keeps_filters else None) for one in episode.turns]
        rollouts.append(make_samples(number, turns, [0.0] * episode.sampled_tokens))
    return rollouts


def _of_sampler(samples: Sequence[Sample]) -> dict[tuple[int, int], Tensor]:
    return {sample.key: torch.tensor(sample.sampler_logprobs, dtype=torch.float64) for sample in samples}


def _by_rollout(rollouts: Sequence[RolloutSamples], values: Logprobs) -> list[list[float]]:
    return [[value for sample in samples for value in values[sample.key].tolist()] for samples in rollouts]


def _token_mean(rows: Sequence[Sequence[float]]) -> float | None:
    values = [value for row in rows for value in row]
    return statistics.fmean(values) if values else None
