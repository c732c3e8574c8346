"""Checks the promises on a user's own model and data, against the model as stock transformers runs it."""

import gc
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError

from steadyrl.backends.local import LocalBackend
from steadyrl.backends.probe import load_policy
from steadyrl.backends.teacher import LocalTeacher
from steadyrl.core.episodes import Turn
from steadyrl.core.errors import RunError, first_line
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import make_plan
from steadyrl.core.recipe import Recipe
from steadyrl.core.results import Check, Verification
from steadyrl.core.shape import Weights
from steadyrl.core.text import counted
from steadyrl.experiments import beyond_rewards
from steadyrl.experiments.measures import (
    TOLERANCES,
    gradient_distance,
    gradient_of,
    largest_difference,
    make_check,
    worst,
)
from steadyrl.experiments.stock import stock_backward, stock_logprobs
from steadyrl.learning.advantages import Rollout
from steadyrl.learning.learner import sampler_gaps
from steadyrl.learning.loss_scale import BACKOFF, FIRST_SCALE, backward_within_range
from steadyrl.learning.micro_batches import Logprobs, MicroBatchRunner
from steadyrl.learning.optimizer import gradient_norm
from steadyrl.learning.samples import Sample, SampleBatch, make_samples, make_update
from steadyrl.model.export import compare_with_start, export
from steadyrl.model.memory import device_bytes
from steadyrl.model.merged_sequence import merge_turns
from steadyrl.model.policy import Policy
from steadyrl.model.precision import choose_device, choose_dtype
from steadyrl.rollout.shared_state import SHARED_STATE_FIX, find_shared_state
from steadyrl.tasks.order import Cursor
from steadyrl.training.setup import Setup
from steadyrl.training.sources import RolloutBatch, RolloutSource

if TYPE_CHECKING:
    from steadyrl.backends.distributed.rpc import Rpc

# The checks run on a small cut of a step, so that they take a minute or two on any model.
MAX_NEW_TOKENS = 16
MAX_NEW_TOKENS_OF_AN_AGENT = 48  # enough for an action, without which no episode has a second turn
MAX_PROMPTS = 4
COMPARED_GROUPS, COMPARED_PER_GROUP = 2, 3
COMPARED_TURNS = 2
FLOAT32_SHARE_OF_MEMORY = 0.8
ADAPTER_NOISE = 0.01

Comparison = Callable[[Setup, Policy], list[Check]]


def verify_setup(setup: Setup, against: Comparison | None = None, rpc: "Rpc | None" = None) -> Verification:
    notify = setup.notify

    def notify_unless_expected(finding: Finding) -> None:
        if finding.rule != "sampling-budget":  # answers this short rarely earn a reward
            notify(finding)

    setup = replace(_cut_down(setup), notify=notify_unless_expected)
    setup.tools.monitor.kept_episodes = []  # shared state is one of the checks here, and stops nothing
    checks, device = _checks(setup, against), choose_device(setup.recipe.model)
    if rpc:
        gc.collect()
        checks += _compare_devices(setup, rpc)
    if choose_dtype(setup.recipe, device, setup.info.config).itemsize > 2:
        return Verification(tuple(checks))
    # Weights that are trained are in float32 as it is. An adapter's frozen base would double in size.
    float32_bytes = Weights.count(setup.info.config.to_dict()).frozen_bytes(4, setup.info.is_quantized)
    if setup.recipe.model.uses_adapter and float32_bytes > FLOAT32_SHARE_OF_MEMORY * device_bytes(device):
        message = "The model does not fit in float32, so a fault as small as 16-bit rounding would go unseen."
        notify(Finding("coarse-checks", "warning", message, "Also verify a smaller model of the same family."))
        return Verification(tuple(checks))
    gc.collect()
    in_float32 = replace(setup, recipe=setup.recipe.changed(model={"dtype": "float32"}), vllm=None)
    again = [*_checks(in_float32, against), *(_compare_devices(in_float32, rpc) if rpc else ())]
    repeated = [replace(check, name=f"{check.name}-float32") for check in again]
    return Verification((*checks, *(check for check in repeated if check.tolerance)))


def _checks(setup: Setup, against: Comparison | None) -> list[Check]:
    notify = setup.notify
    policy = load_policy(setup.recipe, setup.info, notify)
    start = compare_with_start(policy, setup.recipe.model, setup.info)
    backend = LocalBackend(setup, policy)
    batch = RolloutSource(setup, backend).next(0, Cursor())
    compared = _compared(batch)
    checks = list(_compare(policy, setup, compared))
    if setup.tools.pool and not setup.tools.pool.spec.agent:
        checks.append(_independent_workers(setup))
    if policy.shares_prefix:
        checks.append(_prompt_once(policy, setup.recipe, compared, notify))
    checks += beyond_rewards.check_warm_start(setup, policy)
    checks += beyond_rewards.check_teacher(setup, backend, batch.sampled)
    checks += beyond_rewards.check_kl_in_reward(setup, backend, batch.sampled)
    checks += beyond_rewards.check_gdpo(setup, batch.sampled)
    checks += beyond_rewards.check_graders(setup, batch.sampled)
    checks.append(_count_work(setup, backend, batch))  # only now, since it changes the weights
    del backend  # its optimiser's memory is needed
    if against is not None:
        checks += against(setup, policy)
    detail = "the starting policy against the model as transformers and peft load it"
    return [
        make_check("start-logits", start.error, start.tolerance, detail),
        *checks,
        _export_and_reload(setup, policy),
    ]


def _compared(batch: RolloutBatch) -> list[Sequence[Turn]]:
    episodes = [episode for group in batch.sampled[:COMPARED_GROUPS] for episode in group.episodes[:COMPARED_PER_GROUP]]
    compared: list[Sequence[Turn]] = [episode.turns[:COMPARED_TURNS] for episode in episodes if episode.turns]
    if not compared or all(one.ending == "env_failed" for group in batch.sampled for one in group.episodes):
        raise RunError("The environment failed in every episode, so there is nothing to compare. Mend it.")
    return compared


def _compare_devices(setup: Setup, rpc: "Rpc") -> list[Check]:
    """All ranks sample and learn as in a run. One device then learns from the same samples."""
    from steadyrl.backends.distributed.backend import DistributedBackend
    from steadyrl.backends.distributed.worker import Worker

    recipe, backend = setup.recipe, DistributedBackend(setup, rpc)
    batch = RolloutSource(setup, backend).next(0, Cursor())
    episodes = _compared(batch)
    sampled, samples = _samples(episodes, recipe, uneven=False), _samples(episodes, recipe, uneven=True)
    sampler_gap = float(sampler_gaps(sampled, backend.updater.logprobs(sampled)).max())
    logprobs = backend.updater.logprobs(samples)
    old, reference = _made_up_policies(logprobs, recipe)
    backward = partial(backend.updater.backward, samples, old, reference)
    scale = backward_within_range(backward, backend.updater.gradient_norm, backend.updates.loss_scale).scale
    gradient = rpc.all(Worker.whole_gradient, kind="joint")[0]

    policy = load_policy(recipe, setup.info, lambda finding: None)
    alone = _runner(policy, recipe, len(samples), setup.notify)
    gap = largest_difference(logprobs, alone.logprobs(samples))
    alone.backward(samples, old, reference, scale / BACKOFF if scale else 1.0)
    logprob_tolerance, gradient_tolerance = TOLERANCES[policy.network.compute_dtype]
    sampler_tolerance = TOLERANCES[torch.bfloat16][0] if setup.vllm else logprob_tolerance
    detail = f"{recipe.run.devices} {'sharded' if recipe.memory.shard else 'replicated'} devices"
    checks = [
        make_check("devices-sampler-logprobs", sampler_gap, sampler_tolerance, f"sampler against learner, on {detail}"),
        make_check("devices-logprobs", gap, logprob_tolerance, f"{detail} against one"),
        make_check(
            "devices-gradient",
            gradient_distance(gradient, gradient_of(policy)),
            gradient_tolerance,
            f"{detail} against one",
        ),
    ]
    if backend.teacher and setup.teacher_info:
        taught = beyond_rewards.teacher_samples(batch.sampled)
        teacher = LocalTeacher(recipe, setup.teacher_info, [policy.network], lambda finding: None)
        gap = largest_difference(backend.teacher.logprobs(taught), teacher.logprobs(taught))
        checks.append(make_check("devices-teacher-logprobs", gap, logprob_tolerance, f"{detail} against one"))
    return checks


def _independent_workers(setup: Setup) -> Check:
    pool = setup.tools.env
    problem = find_shared_state(pool, setup.tools.monitor.kept_episodes or ()) if pool.spec.check_shared_state else None
    detail = f"{problem} {SHARED_STATE_FIX}" if problem else "episodes replayed alone and beside another worker's"
    if not pool.spec.check_shared_state:
        detail = "not tried, since env.check_shared_state is false"
    return make_check("independent-workers", int(problem is not None), 0, detail)


def _export_and_reload(setup: Setup, policy: Policy) -> Check:
    """A new adapter changes nothing, and so would hide a wrong merge. It is first given weights that do."""
    generator = torch.Generator().manual_seed(0)
    for weight in policy.trainable().values() if policy.adapter else ():
        weight.data += ADAPTER_NOISE * torch.randn(weight.shape, generator=generator).to(weight)
    try:
        with tempfile.TemporaryDirectory() as folder:
            found = export(policy, setup.recipe.model, setup.info, setup.chat, Path(folder))
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write a trial export: {first_line(error)}. Set TMPDIR to a folder with room.") from None
    detail = found.fault or "a trial final/, loaded again, against the policy"
    return Check("final-logits", found.problem is None, found.error, found.tolerance, detail)


def _cut_down(setup: Setup) -> Setup:
    batch, new_tokens = setup.recipe.batch, MAX_NEW_TOKENS_OF_AN_AGENT if setup.recipe.env else MAX_NEW_TOKENS
    small = {"prompts_per_step": min(batch.prompts_per_step, MAX_PROMPTS), "max_prompts_per_step": None}
    if setup.plan.rollouts_per_step * setup.plan.epochs_per_step % setup.plan.updates_per_step == 0:
        # Updates that were all of one size stay so, which TRL needs.
        per_epoch = math.gcd(setup.plan.updates_per_step // setup.plan.epochs_per_step, MAX_PROMPTS * batch.group_size)
        small["updates_per_step"] = per_epoch * batch.epochs_per_step
    recipe = setup.recipe.changed(
        batch=small if batch.prompts_per_step > MAX_PROMPTS else {},
        sampling={"max_new_tokens": min(setup.recipe.sampling.max_new_tokens, new_tokens)},
        algorithm={"overlong_buffer_tokens": None},
        run={"steps": 1},
    )
    return with_recipe(setup, recipe)


def with_recipe(setup: Setup, recipe: Recipe) -> Setup:
    return replace(
        setup, recipe=recipe, plan=make_plan(recipe, len(setup.tasks), True, len(setup.demonstrations or ()))
    )


def _runner(policy: Policy, recipe: Recipe, size: int, notify: Notify) -> MicroBatchRunner:
    sizes = {"update_micro_batch": size, "experience_micro_batch": size}
    return MicroBatchRunner(policy, recipe.changed(memory=sizes), notify)


def _samples(episodes: Sequence[Sequence[Turn]], recipe: Recipe, uneven: bool) -> tuple[Sample, ...]:
    """Made-up advantages and lengths, since real ones may be all alike and would then prove nothing."""
    rollouts = []
    for number, sequence in enumerate(sequence for turns in episodes for sequence in merge_turns(turns)):
        *earlier, last = sequence.turns
        end = max(1, len(last.sampled_ids) - (5 * number % 13 if uneven else 0))
        masks = last.choices and last.choices[:end], last.allowed and last.allowed[:end]
        routes = None if last.routes is None else last.routes[: len(last.routes) - len(last.sampled_ids) + end]
        turns = [*earlier, Turn(last.prompt, last.sampled_ids[:end], last.logprobs[:end], "stop", *masks, routes)]
        tokens = sum(len(turn.sampled_ids) for turn in turns)
        advantages = [(-1) ** number * (1 + number / 3 + token % 3 / 4) for token in range(tokens)]
        rollouts.append(make_samples(number, turns, advantages))
    return make_update(rollouts, recipe.algorithm, recipe.sampling.max_new_tokens).samples


def _compare(policy: Policy, setup: Setup, episodes: Sequence[Sequence[Turn]]) -> Iterator[Check]:
    recipe, notify = setup.recipe, setup.notify
    logprob_tolerance, gradient_tolerance = TOLERANCES[policy.network.compute_dtype]
    sampled = _samples(episodes, recipe, uneven=False)
    whole, *split = (_runner(policy, recipe, size, notify) for size in (len(sampled), 1, 2))
    gap = float(sampler_gaps(sampled, whole.logprobs(sampled)).max())
    sampler_tolerance = TOLERANCES[torch.bfloat16][0] if setup.vllm else logprob_tolerance  # vLLM has its own dtype
    yield make_check("sampler-learner-logprobs", gap, sampler_tolerance, "largest gap")

    samples = _samples(episodes, recipe, uneven=True)
    sizes = f"{len(samples)} sequences at a time against 1 and 2"
    logprobs = whole.logprobs(samples)
    gaps = [largest_difference(logprobs, runner.logprobs(samples)) for runner in split]
    yield make_check("micro-batch-logprobs", worst(gaps), logprob_tolerance, sizes)
    stock = stock_logprobs(policy, samples, recipe.sampling.temperature)
    path = "shared-prefix" if policy.shares_prefix else "plain"
    detail = f"the {path} path against stock transformers"
    yield make_check("fast-path-logprobs", largest_difference(logprobs, stock), logprob_tolerance, detail)

    old, reference = _made_up_policies(logprobs, recipe)
    first_scale = FIRST_SCALE if policy.network.compute_dtype == torch.float16 else None
    backward, norm = partial(whole.backward, samples, old, reference), partial(gradient_norm, policy.trainable())
    scale = backward_within_range(backward, norm, first_scale).scale
    scale = scale / BACKOFF if scale else 1.0  # room for the others, whose partial sums may be larger
    gradient = {name: values.to("cpu", copy=True) for name, values in gradient_of(policy).items()}
    distances = []
    for runner in split:
        runner.backward(samples, old, reference, scale)
        distances.append(gradient_distance(gradient, gradient_of(policy)))
    yield make_check("micro-batch-gradient", worst(distances), gradient_tolerance, sizes)
    stock_backward(policy, samples, old, reference, recipe, scale)
    yield make_check("fast-path-gradient", gradient_distance(gradient, gradient_of(policy)), gradient_tolerance, detail)
    policy.network.model.zero_grad()


def _made_up_policies(logprobs: Logprobs, recipe: Recipe) -> tuple[Logprobs, Logprobs | None]:
    """An old and a reference policy, so that clipping and KL take part. Two samples in six are clipped.

    The ratios lie well clear of the ends of any usual clip range, where rounding alone would switch a gradient off.
    """
    old = _shifted(logprobs, (0.5, -0.5, -0.5, -0.5, 0.5, 0.5))
    return old, _shifted(logprobs, (-1.0, 1.0, 0.5)) if recipe.algorithm.has_kl_loss else None


def _shifted(logprobs: Logprobs, offsets: Sequence[float]) -> Logprobs:
    return {key: values + offsets[key[0] % len(offsets)] for key, values in logprobs.items()}


@contextmanager
def _counting_tokens(policy: Policy) -> Iterator[list[int]]:
    """Count what enters the embedding layer, whatever the code in front of it believes."""
    calls: list[int] = []
    embedding = policy.network.model.get_input_embeddings()
    hook = embedding.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].numel()))
    try:
        yield calls
    finally:
        hook.remove()


def _prompt_once(policy: Policy, recipe: Recipe, episodes: Sequence[Sequence[Turn]], notify: Notify) -> Check:
    samples = _samples(episodes, recipe, uneven=True)
    sequences = [sample.sequence for sample in samples]
    needed = sum(len(prompt.ids) for prompt in {sequence.prompt for sequence in sequences})
    needed += sum(len(sequence.suffix_ids) for sequence in sequences)
    with _counting_tokens(policy) as calls:
        _runner(policy, recipe, 1, notify).logprobs(samples)
    return make_check("prompt-computed-once", abs(sum(calls) - needed), 0, f"{sum(calls)} tokens run, {needed} needed")


def with_made_up_advantages(setup: Setup, batch: RolloutBatch) -> SampleBatch:
    """A full step in which every group has something to teach, whatever the filter and the rewards made of it.

    Equal completions get the same sign. Otherwise they could cancel, and leave only rounding to be compared.
    """
    rollouts: list[Rollout] = []
    for group in batch.sampled[: setup.plan.prompts_per_step]:
        replies = [[turn.sampled_ids for turn in episode.turns] for episode in group.episodes]
        for index, episode in enumerate(group.episodes):
            sign = 1 if replies[index] == replies[0] else -1
            finished = replace(episode, turns=tuple(replace(turn, stop_reason="stop") for turn in episode.turns))
            rollouts.append(Rollout(finished, sign * (1 + len(rollouts) % 3 / 2) if episode.turns else None))
    return SampleBatch([rollout.samples(number) for number, rollout in enumerate(rollouts)])


def _count_work(setup: Setup, backend: LocalBackend, batch: RolloutBatch) -> Check:
    """One real step. Its rewards are replaced, so that filtering and missing scores cannot excuse a miscount."""
    plan = setup.plan
    groups = batch.sampled[: plan.prompts_per_step]
    updates: list[None] = []
    backend.optimizer.adam.register_step_post_hook(lambda *_: updates.append(None))
    backend.learn(with_made_up_advantages(setup, batch))
    prompts, rollouts = len({group.task.index for group in groups}), sum(len(group.episodes) for group in groups)
    surplus = max(0, len(batch.sampled) - plan.max_prompts_per_step) + max(0, batch.kept_groups - plan.prompts_per_step)
    planned = (plan.prompts_per_step, plan.rollouts_per_step, plan.updates_per_step)
    difference = surplus + sum(abs(a - b) for a, b in zip(planned, (prompts, rollouts, len(updates)), strict=True))
    detail = (
        f"counted {counted(prompts, 'prompt')}, {counted(rollouts, 'rollout')} and {counted(len(updates), 'update')}"
    )
    return make_check("plan-counted-work", difference, 0, detail)
