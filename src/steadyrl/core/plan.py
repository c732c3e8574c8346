"""The only place where sizes are derived from a recipe."""

import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction

from steadyrl.core.agent import MAX_WORKERS, EnvSpec
from steadyrl.core.algorithm import PRESETS, Algorithm
from steadyrl.core.conflicts import conflicts
from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.findings import Finding, Refusal
from steadyrl.core.imitation import Teacher, WarmStart
from steadyrl.core.judge import JUDGE
from steadyrl.core.recipe import Recipe
from steadyrl.core.text import counted

MAX_ROLLOUTS_PER_STEP = 1_000_000
DEFAULT_BUDGET_FACTOR = 4  # dynamic sampling may try this many prompts for each one that it needs
DEFAULT_ENV_WORKERS = 32
DAPO_BUFFER_SHARE = 0.2  # the paper's 4,096 of 20,480 tokens


@dataclass(frozen=True)
class WarmStartPlan:
    demonstrations: int
    demonstrations_per_step: int
    steps: int  # each makes one update


@dataclass(frozen=True)
class Plan:
    tasks: int
    prompts_per_step: int
    group_size: int
    rollouts_per_step: int
    max_prompts_per_step: int  # above prompts_per_step only under dynamic sampling
    updates_per_step: int
    epochs_per_step: int
    steps: int
    steps_per_epoch: int
    total_updates: int
    warmup_updates: int
    clip_low: float | None  # None where the objective has no clip range
    clip_high: float | None
    overlong_buffer_tokens: int
    findings: tuple[Finding, ...]
    env_workers: int = 0
    warm_start: WarmStartPlan | None = None

    def update_slices(self, rollouts: int) -> list[range]:
        """Which of a step's rollouts each update learns from. Slices are contiguous, so groups mostly stay whole."""
        return [
            part
            for updates in _even_parts(self.updates_per_step, self.epochs_per_step)
            for part in _even_parts(rollouts, len(updates))
            if part
        ]


def _even_parts(total: int, parts: int) -> list[range]:
    return [range(total * index // parts, total * (index + 1) // parts) for index in range(parts)]


def _step_sizes(recipe: Recipe, tasks: int) -> tuple[int, int, int]:
    """Prompts, rollouts and updates."""
    batch = recipe.batch
    prompts = min(batch.prompts_per_step, tasks)
    return prompts, prompts * batch.group_size, batch.updates_per_step or batch.epochs_per_step


def make_plan(recipe: Recipe, tasks: int, trains: bool = True, demonstrations: int = 0) -> Plan:
    if refusals := impossibilities(recipe, tasks, trains):
        raise InputError("\n".join(f"{refusal.message} {refusal.fix}" for refusal in refusals))
    algorithm, batch = recipe.algorithm, recipe.batch
    prompts, rollouts, updates = _step_sizes(recipe, tasks)
    steps = recipe.run.steps
    if steps is None:
        steps = math.ceil(Fraction(str(recipe.run.epochs)) * tasks / prompts)
    epochs_per_step = max(batch.epochs_per_step, math.ceil(updates / rollouts))
    budget = batch.max_prompts_per_step or DEFAULT_BUDGET_FACTOR * prompts
    buffer_tokens = algorithm.overlong_buffer_tokens or round(DAPO_BUFFER_SHARE * recipe.sampling.max_new_tokens)
    share_updates = math.ceil(Fraction(str(recipe.optimizer.warmup_share)) * steps * updates)
    clips = algorithm.clipping in ("hard", "weight")
    return Plan(
        tasks=tasks,
        prompts_per_step=prompts,
        group_size=batch.group_size,
        rollouts_per_step=rollouts,
        max_prompts_per_step=min(budget, tasks) if recipe.drops_groups else prompts,
        updates_per_step=updates,
        epochs_per_step=epochs_per_step,
        steps=steps,
        steps_per_epoch=math.ceil(tasks / prompts),
        total_updates=steps * updates,
        warmup_updates=recipe.optimizer.warmup_steps * updates or share_updates,
        clip_low=algorithm.clip_low if clips else None,
        clip_high=algorithm.clip_high if clips else None,
        overlong_buffer_tokens=max(1, buffer_tokens) if algorithm.overlong_penalty else 0,
        findings=tuple(_surprises(recipe, tasks, rollouts, steps, epochs_per_step)),
        env_workers=_env_workers(recipe, rollouts),
        warm_start=plan_warm_start(recipe.warm_start, demonstrations) if recipe.warm_start and demonstrations else None,
    )


def plan_warm_start(settings: WarmStart, demonstrations: int) -> WarmStartPlan:
    per_step = min(settings.demonstrations_per_step, demonstrations)
    return WarmStartPlan(demonstrations, per_step, settings.steps or math.ceil(demonstrations / per_step))


def describe_warm_start(settings: WarmStart, plan: WarmStartPlan | None) -> str:
    """Without a `plan`, the number of demonstrations is not known."""
    if plan is None:
        steps = counted(settings.steps, "step") if settings.steps else "one epoch"
        return f"{steps}, with up to {settings.demonstrations_per_step} demonstrations a step, at lr {settings.lr:g}"
    sizes = f"{plan.demonstrations_per_step} of {counted(plan.demonstrations, 'demonstration')}"
    return f"{counted(plan.steps, 'step')}, each with {sizes}, at lr {settings.lr:g}"


def describe_teacher(teacher: Teacher) -> str:
    where = f"{teacher.name or 'the model'} at {teacher.server}" if teacher.server else teacher.name
    return f"{where}, with coef {teacher.coef:g}"


def as_warm_start(recipe: Recipe, plan: Plan) -> tuple[Recipe, Plan]:
    """What the learner goes by in the warm start. With advantages of 1, this loss is the tokens' mean of -log p."""
    assert recipe.warm_start and plan.warm_start
    optimizer = recipe.warm_start.model_dump(include={"lr", "schedule"}) | {"final_lr_share": 0.0}
    recipe = recipe.changed(optimizer=optimizer, sampling={"temperature": 1.0})
    recipe = recipe.model_copy(update={"algorithm": Algorithm(clipping="weight", averaging="token")})
    steps = plan.warm_start.steps
    return recipe, replace(plan, updates_per_step=1, epochs_per_step=1, total_updates=steps, warmup_updates=0)


def _env_workers(recipe: Recipe, rollouts: int) -> int:
    """Whole groups where possible, since the episodes that run together share their first prompt."""
    if recipe.env is None:
        return 0
    if recipe.env.instances:
        return len(recipe.env.instances)
    if str(recipe.env.name).partition(":")[0] == "openenv":  # a server takes one connection unless it is told otherwise
        return recipe.env.workers or 1
    groups = max(1, DEFAULT_ENV_WORKERS // recipe.batch.group_size)
    return recipe.env.workers or min(rollouts, groups * recipe.batch.group_size, MAX_WORKERS)


def _names_one_machine(env: EnvSpec) -> bool:
    keys = (key.lower() for key in env.args)
    has_address = any(re.search(r"(^|_)(url|host|port|ip|display|server|address)$", key) for key in keys)
    return has_address and env.check_shared_state and not env.instances and not str(env.name).startswith("openenv")


def impossibilities(recipe: Recipe, tasks: int, trains: bool = True) -> list[Refusal]:
    algorithm, batch, sampling = recipe.algorithm, recipe.batch, recipe.sampling
    _, rollouts, updates = _step_sizes(recipe, tasks)
    budget, names = batch.max_prompts_per_step, list(recipe.reward_weights)
    uses_rewards = trains and recipe.learns_from_rewards
    chosen = [("eval.pass_on", recipe.eval.pass_on), ("algorithm.filter_reward", algorithm.filter_reward)]
    chosen += [("algorithm.components", name) for name in algorithm.components]
    rules = [
        *(
            (
                name is not None and not any(f"{name}/".startswith(f"{known}/") for known in names),
                ("invalid-value", key),
                f"{key} is {name}, which names no reward.",
                did_you_mean(str(name), names),
            )
            for key, name in chosen
        ),
        (
            recipe.run.steps == 0 and recipe.warm_start is None and trains,
            ("invalid-value", "run.steps"),
            "run.steps is 0, and there is no warm start, so nothing would be trained.",
            "Set it to 1 or more.",
        ),
        (
            recipe.teacher is not None and not (recipe.teacher.coef or recipe.learns_from_rewards),
            ("conflict", "teacher.coef"),
            "teacher.coef is 0, and no reward is used, so nothing would be learned.",
            "Raise it.",
        ),
        (
            batch.group_size == 1 and algorithm.compares_within_groups and uses_rewards,
            ("group-too-small", "batch.group_size"),
            "batch.group_size is 1, but this algorithm compares the rollouts of a group, so nothing would be learned.",
            "Set it to 2 or more, or use the reinforce++ or remax preset.",
        ),
        (
            rollouts == 1 and "batch" in (algorithm.baseline, algorithm.scaling) and uses_rewards,
            ("group-too-small", "batch.group_size"),
            "A step holds 1 rollout, which has nothing to be compared with.",
            "Raise batch.group_size.",
        ),
        (
            rollouts > MAX_ROLLOUTS_PER_STEP,
            ("invalid-value", "batch.prompts_per_step"),
            f"A step would hold {rollouts:,} rollouts, over the limit of {MAX_ROLLOUTS_PER_STEP:,}.",
            "Lower batch.prompts_per_step or batch.group_size.",
        ),
        (
            updates < batch.epochs_per_step,
            ("conflict", "batch.updates_per_step"),
            f"batch.updates_per_step is {updates}, but batch.epochs_per_step is {batch.epochs_per_step} and each epoch "
            "needs an update.",
            f"Set updates_per_step to {batch.epochs_per_step} or more; it counts all of them.",
        ),
        (
            sampling.temperature == 0 or sampling.top_k == 1,
            ("invalid-value", "sampling.top_k" if sampling.temperature else "sampling.temperature"),
            f"sampling.{'top_k is 1' if sampling.temperature else 'temperature is 0'}, so every rollout of a group "
            "would be the same.",
            "Raise it; for greedy evaluation set eval.temperature.",
        ),
        (
            sampling.constraint == "actions" and recipe.env is None,
            ("conflict", "sampling.constraint"),
            "sampling.constraint is actions, but there is no environment to define them.",
            "Set env, or give a regex.",
        ),
        (
            recipe.vllm is not None and sampling.constraint is not None,
            ("conflict", "sampling.constraint"),
            "sampling.constraint is set, but vLLM does not say which tokens it allowed, so the loss could not agree.",
            "Remove it, or sample without vllm.",
        ),
        (
            recipe.vllm is not None and not sampling.top_k and (sampling.top_p < 1 or sampling.min_p > 0),
            ("conflict", "sampling.top_p" if sampling.top_p < 1 else "sampling.min_p"),
            "Under top_p or min_p, vLLM can list the tokens that it kept only if top_k bounds them.",
            "Set sampling.top_k too, such as 20, or remove that filter.",
        ),
        (
            recipe.vllm is not None and (sampling.temperature > 2 or 0 < sampling.temperature < 0.01),
            ("conflict", "sampling.temperature"),
            f"sampling.temperature is {sampling.temperature:g}, and vLLM takes none above 2 or below 0.01.",
            "Change it, or sample without vllm.",
        ),
        (
            budget is not None and not algorithm.dynamic_sampling,
            ("conflict", "batch.max_prompts_per_step"),
            "batch.max_prompts_per_step is the budget of dynamic sampling, which is off.",
            "Set algorithm.dynamic_sampling: true, or remove it.",
        ),
        (
            budget is not None and budget * batch.group_size < rollouts,
            ("conflict", "batch.max_prompts_per_step"),
            f"batch.max_prompts_per_step is {budget}, below batch.prompts_per_step.",
            "Raise it.",
        ),
        (
            (algorithm.overlong_buffer_tokens or 0) > sampling.max_new_tokens,
            ("conflict", "algorithm.overlong_buffer_tokens"),
            f"algorithm.overlong_buffer_tokens is {algorithm.overlong_buffer_tokens}, above "
            f"sampling.max_new_tokens ({sampling.max_new_tokens}).",
            "Lower it.",
        ),
    ]
    refusals = [Refusal(*rule_and_key, message, fix) for broken, rule_and_key, message, fix in rules if broken]
    return refusals + [Refusal("conflict", *conflict) for conflict in conflicts(recipe, trains=trains)]


def _surprises(recipe: Recipe, tasks: int, rollouts: int, steps: int, epochs_per_step: int) -> list[Finding]:
    algorithm, batch = recipe.algorithm, recipe.batch
    preset = PRESETS[algorithm.preset]
    rules = [
        (
            bool(preset) and all(getattr(algorithm, key) != value for key, value in preset.items()),
            "preset-overridden",
            f"algorithm.preset is {algorithm.preset}, but the recipe sets every key that this preset would.",
            f"Remove {', '.join(preset)} from algorithm.",
        ),
        (
            recipe.memory.shard and recipe.run.devices == 1,
            "nothing-to-shard",
            "memory.shard is true, but there is only one device, so it saves no memory.",
            "Add --devices, or remove it.",
        ),
        (
            algorithm.credit != "episode" and recipe.env is None,
            "credit-without-turns",
            f"algorithm.credit is {algorithm.credit}, but without an env each rollout has only one turn.",
            "Set env, or use the grpo preset.",
        ),
        (
            recipe.env is not None and _env_workers(recipe, rollouts) > 1 and _names_one_machine(recipe.env),
            "shared-machine",
            f"env.args names one machine, and {_env_workers(recipe, rollouts)} episodes would use it at once.",
            "If it keeps an episode's state, use env.instances. If not, set env.check_shared_state: false.",
        ),
        (
            batch.prompts_per_step > tasks,
            "small-dataset",
            f"batch.prompts_per_step is {batch.prompts_per_step}, but the data holds {counted(tasks, 'task')}. "
            f"Each step holds each task once: {counted(rollouts, 'rollout')}.",
            f"Set batch.prompts_per_step to {tasks}, or add tasks.",
        ),
        (
            epochs_per_step > batch.epochs_per_step,
            "more-updates-than-rollouts",
            f"batch.updates_per_step is {batch.updates_per_step} for {counted(rollouts, 'rollout')}, "
            f"so each step passes over its rollouts {epochs_per_step} times.",
            f"Lower it to {rollouts}, or set batch.epochs_per_step to {epochs_per_step}.",
        ),
        (
            any("\\n" in text for text in recipe.sampling.stop_strings),
            "literal-backslash",
            "sampling.stop_strings holds a backslash and the letter n, and not a line break.",
            'For a line break, write "\\n" in double quotes.',
        ),
        (
            recipe.optimizer.warmup_steps > steps,
            "warmup-outlasts-run",
            f"optimizer.warmup_steps is {recipe.optimizer.warmup_steps} in a run of {counted(steps, 'step')}, "
            "so optimizer.lr is never reached.",
            "Shorten the warm-up.",
        ),
        (
            algorithm.clipping == "hard" and 0.5 < algorithm.clip_low < 1 < algorithm.clip_high,
            "absolute-clip-bounds",
            f"algorithm.clip_low and clip_high are distances from 1, so the ratio may range from "
            f"{1 - algorithm.clip_low:g} to {1 + algorithm.clip_high:g}.",
            f"For {algorithm.clip_low:g} to {algorithm.clip_high:g}, set clip_low: {1 - algorithm.clip_low:g} "
            f"and clip_high: {algorithm.clip_high - 1:g}.",
        ),
        (
            bool(recipe.vllm and recipe.vllm.sample_ahead) and algorithm.importance_sampling == "none",
            "stale-samples",
            "vllm.sample_ahead samples with the weights of one step before, and nothing corrects for that.",
            "Set algorithm.importance_sampling: token-truncate.",
        ),
        (
            algorithm.dynamic_sampling and recipe.teacher is not None,
            "teacher-keeps-groups",
            "algorithm.dynamic_sampling drops no group here, since equal rewards leave the teacher's signal.",
            "Set it to false.",
        ),
        (
            recipe.data.eval is not None and not recipe.reward_weights,
            "nothing-to-evaluate",
            "data.eval is set, but without rewards its answers are only logged, and get no score.",
            "Add a reward. With teacher.use_rewards: false, it is measured and not trained on.",
        ),
        (
            recipe.data.eval is not None
            and any(
                one.function == JUDGE and one.weight and str(one.args.get("mode")).lower() == "rank"
                for one in recipe.rewards
            ),
            "ranked-evaluation",
            "data.eval is scored by a judge that ranks, whose scores compare only within a group, and may mislead.",
            "Follow a reward with `weight: 0`, such as a judge in the mode score.",
        ),
        (
            algorithm.aggregation != "sum" and len(algorithm.components or recipe.reward_weights) == 1,
            "one-component",
            "algorithm.aggregation normalises each reward apart, and there is only one, so this is much like grpo.",
            "If the reward returns several numbers in a dict, name them in algorithm.components.",
        ),
        (
            algorithm.kl_in_reward and not algorithm.kl_coef,
            "kl-without-weight",
            "algorithm.kl_in_reward is true, but algorithm.kl_coef is 0, so there is no KL.",
            "Set it, say to 0.001.",
        ),
        (
            algorithm.has_kl_loss and algorithm.kl_estimator == "k1" and not algorithm.kl_times_ratio,
            "kl-without-pull",
            "As a loss, the k1 estimator has a gradient of zero on average, so it will not hold the policy back.",
            "Set algorithm.kl_times_ratio: true, or use k2 or k3.",
        ),
    ]
    return [Finding(rule, "warning", message, fix) for applies, rule, message, fix in rules if applies]
