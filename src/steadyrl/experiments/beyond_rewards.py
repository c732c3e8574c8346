"""`verify`'s checks of a warm start, a teacher, a KL in the reward, GDPO, reward models and judges."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from steadyrl.backends.backend import Backend
from steadyrl.backends.teacher import LocalTeacher
from steadyrl.core.episodes import Episode, Group
from steadyrl.core.judge import JUDGE
from steadyrl.core.plan import as_warm_start
from steadyrl.core.results import Check
from steadyrl.core.text import counted
from steadyrl.experiments.measures import TOLERANCES, gradient_distance, gradient_of, largest_difference, make_check
from steadyrl.experiments.stock import stock_cross_entropy, stock_logprobs
from steadyrl.learning.advantages import estimate_advantages, normalized_rewards
from steadyrl.learning.loss_scale import BACKOFF, FIRST_SCALE, backward_within_range
from steadyrl.learning.losses import kl_estimate
from steadyrl.learning.micro_batches import MicroBatchRunner
from steadyrl.learning.optimizer import gradient_norm
from steadyrl.learning.samples import Sample, make_samples, make_update
from steadyrl.model.policy import Policy
from steadyrl.model.reward_model import RewardModel
from steadyrl.rollout.demonstrations import DemonstrationPlayer
from steadyrl.tasks.demonstrations import Demonstration
from steadyrl.tasks.rewards.records import Failure, Score, Scores
from steadyrl.training.credit import as_samples, reference_kls
from steadyrl.training.setup import Setup

COMPARED_DEMONSTRATIONS, COMPARED_EPISODES = 3, 4
WEIGHT_NOISE = 1e-3
ADVANTAGE_TOLERANCE = 1e-9


def check_warm_start(setup: Setup, policy: Policy) -> Iterator[Check]:
    if setup.demonstrations is None:
        return
    recipe, _ = as_warm_start(setup.recipe, setup.plan)
    player = DemonstrationPlayer(setup.tools)
    played = [player.turns(Demonstration.of(row)) for row in islice(setup.demonstrations, COMPARED_DEMONSTRATIONS)]
    tokens = [sum(len(turn.sampled_ids) for turn in turns) for turns in played]
    rollouts = [make_samples(number, turns, [1.0] * tokens[number]) for number, turns in enumerate(played)]
    samples = make_update(rollouts, recipe.algorithm, recipe.sampling.max_new_tokens).samples
    backward = partial(MicroBatchRunner(policy, recipe, setup.notify).backward, samples, None, None)
    first_scale = FIRST_SCALE if policy.network.compute_dtype == torch.float16 else None
    done = backward_within_range(backward, partial(gradient_norm, policy.trainable()), first_scale)
    gradient = {name: values.to("cpu", copy=True) for name, values in gradient_of(policy).items()}
    turns = [turn for turns in played for turn in turns]
    loss = stock_cross_entropy(policy, turns, done.scale / BACKOFF if done.scale else 1.0)
    loss_tolerance, gradient_tolerance = TOLERANCES[policy.network.compute_dtype]
    detail = f"{counted(sum(tokens), 'reply token')} against stock transformers' cross-entropy"
    yield make_check("warm-start-loss", abs(done.backward.sums.loss - loss), loss_tolerance, detail)
    yield make_check(
        "warm-start-gradient", gradient_distance(gradient, gradient_of(policy)), gradient_tolerance, detail
    )
    policy.network.model.zero_grad()


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes[:2] if episode.turns][:COMPARED_EPISODES]


def teacher_samples(groups: Sequence[Group]) -> list[Sample]:
    return [sample for rollout in as_samples(_episodes(groups), keeps_filters=False) for sample in rollout]


def check_teacher(setup: Setup, backend: Backend, groups: Sequence[Group]) -> Iterator[Check]:
    teacher, samples = backend.teacher, teacher_samples(groups)
    if isinstance(teacher, LocalTeacher):
        expected = stock_logprobs(teacher.policy, list(map(teacher.fitted, samples)), setup.recipe.sampling.temperature)
        tolerance, detail = TOLERANCES[teacher.policy.network.compute_dtype][0], "against stock transformers"
    elif teacher and setup.teacher_server:
        uncached = setup.teacher_server.logprobs([sample.sequence for sample in samples], uses_cache=False)
        expected = {sample.key: torch.tensor(values) for sample, values in zip(samples, uncached, strict=True)}
        tolerance, detail = TOLERANCES[torch.bfloat16][0], "with the server's prefix cache against without"
    else:
        return
    yield make_check("teacher-logprobs", largest_difference(teacher.logprobs(samples), expected), tolerance, detail)


def check_kl_in_reward(setup: Setup, backend: Backend, groups: Sequence[Group]) -> Iterator[Check]:
    """The policy is still its own reference, so for a while it is moved away from that."""
    algorithm, temperature, policy = setup.recipe.algorithm, setup.recipe.sampling.temperature, backend.policy
    if not (algorithm.kl_in_reward and algorithm.kl_coef):
        return
    episodes, generator = _episodes(groups), torch.Generator().manual_seed(0)
    samples = [sample for rollout in as_samples(episodes) for sample in rollout]
    reference = stock_logprobs(policy, samples, temperature)
    moved = policy.snapshot()
    for weight in moved.values():
        weight += WEIGHT_NOISE * torch.randn(weight.shape, generator=generator).to(weight)
    with policy.with_weights(moved):
        own = stock_logprobs(policy, samples, temperature)
        found = torch.tensor([value for row in reference_kls(episodes, backend) for value in row], dtype=torch.float64)
    expected: Tensor = torch.cat([kl_estimate(reference[one.key] - own[one.key], algorithm).cpu() for one in samples])
    tolerance = 2 * TOLERANCES[policy.network.compute_dtype][0]  # of two log-probs
    detail = "each token's KL of a moved policy, against stock transformers"
    yield make_check("reward-kl", float((found - expected).abs().max()), tolerance, detail)


def check_gdpo(setup: Setup, groups: Sequence[Group]) -> Iterator[Check]:
    """With made-up rewards of very different sizes, since answers this short may all score alike."""
    recipe, algorithm = setup.recipe, setup.recipe.algorithm
    groups = [group for group in groups if all(one.turns and one.ending != "env_failed" for one in group.episodes)]
    weights = algorithm.components or recipe.reward_weights
    if algorithm.aggregation == "sum" or not (groups and recipe.learns_from_rewards):
        return
    shape = (len(groups), setup.plan.group_size, len(weights))
    table = np.random.default_rng(0).random(shape) * 10.0 ** np.arange(len(weights))
    scores = (table - table.mean(1, keepdims=True)) / (table.std(1, ddof=1, keepdims=True) + algorithm.std_epsilon)
    sums = scores @ np.array(list(weights.values()))
    expected = sums / (sums.std(ddof=1) + algorithm.std_epsilon)

    made_up = []
    for group, rows in zip(groups, table.tolist(), strict=True):
        pairs = zip(group.episodes, rows, strict=True)
        episodes = [
            replace(one, reward=0.0, rewards=dict(zip(weights, row, strict=True)), play=None) for one, row in pairs
        ]
        totals = zip(episodes, normalized_rewards(episodes, recipe), strict=True)
        made_up.append(Group(group.task, tuple(replace(one, reward=total) for one, total in totals)))
    as_published = algorithm.model_copy(update={"baseline": "group", "scaling": "batch", "mask_truncated": False})
    found = np.array([one.advantage for one in estimate_advantages(made_up, as_published, 1, 0)])
    difference = float(np.abs(found - expected.flatten()).max())
    yield make_check("gdpo-advantages", difference, ADVANTAGE_TOLERANCE, "against the formula, on made-up rewards")


def check_graders(setup: Setup, groups: Sequence[Group]) -> Iterator[Check]:
    call = setup.tools.scorer.make_call(groups, 0, 1)
    for reward in setup.tools.scorer.rewards if call else ():
        assert call is not None
        name = reward.spec.name
        if isinstance(reward.runner, RewardModel):
            indices = range(min(len(call.samples), 2 * COMPARED_EPISODES))
            together = _values(reward.retry(call, indices))
            alone = np.concatenate([_values(reward.retry(call, [index])) for index in indices])
            gap = float((np.abs(together - alone) / np.maximum(1, np.abs(alone))).max())
            tolerance = TOLERANCES[reward.runner.dtype][0]
            yield make_check(f"reward-model-batch/{name}", gap, tolerance, "in one batch against one at a time")
        elif reward.spec.function == JUDGE:
            judged = [one for group in groups for one in group.episodes if name in one.rewards]
            missing = sum(one.rewards[name] is None for one in judged)
            detail = f"it gave a readable score to {len(judged) - missing} of {counted(len(judged), 'rollout')}"
            yield make_check(f"judge-answers/{name}", missing, 0, detail)


def _values(result: Scores | Failure) -> np.ndarray:
    scores = [result] if isinstance(result, Failure) else result
    return np.array([one.value if isinstance(one, Score) else np.nan for one in scores], dtype=float)
