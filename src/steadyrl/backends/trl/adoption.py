"""Reads a user's GRPOConfig into the recipe, so that the printed plan is what TRL will do."""

import math
import os
from typing import Any

from pydantic import ValidationError
from trl import GRPOConfig

from steadyrl.backends.trl.own_config import BATCH_SIZES, CHECKPOINTING, OwnConfig
from steadyrl.core.agent import MAX_TURNS
from steadyrl.core.algorithm import TRL_LOSS_TYPES
from steadyrl.core.errors import InputError
from steadyrl.core.fields import flatten
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Recipe
from steadyrl.core.recipe_errors import explain
from steadyrl.core.text import counted, excerpt


def adopt(recipe: Recipe, own: OwnConfig, *further: dict[str, dict[str, Any]]) -> tuple[Recipe, list[Finding]]:
    """The recipe with all that the config decides, and what is worth saying about that."""
    values = recipe.model_dump()
    for layer in (_as_recipe(recipe, own.config), _tool_limits(recipe, own), _where_it_decides(recipe, own), *further):
        for section, settings in layer.items():
            values[section] |= settings
    try:
        adopted = Recipe.model_validate(values)
    except ValidationError as error:
        raise explain(error, values, {"": "your GRPOConfig"}) from None
    before, after = flatten(recipe.model_dump()), flatten(adopted.model_dump())
    before["batch.updates_per_step"] = recipe.batch.updates_per_step or recipe.batch.epochs_per_step
    replaced = [
        f"{key} {excerpt(old)} -> {excerpt(after[key])}"
        for key, old in before.items()
        if after.get(key, old) != old and key != "algorithm.preset"
    ]
    notes = [f"Your GRPOConfig replaces: {'; '.join(replaced)}."] * bool(replaced)
    if own.is_whole and not _sets_length(recipe, own):
        notes.append("Its length is at TRL's default, so the recipe's holds. For 3 epochs, set run.epochs.")
    if recipe.run.output and "output_dir" in own.named and not own.has_output(recipe.run.output):
        notes.append("The run goes to run.output, and not to output_dir.")
    findings = [Finding("trl-config-wins", "note", " ".join(notes))] if notes else []
    return adopted, [*findings, *_surprises(own.config)]


def small_dataset(config: GRPOConfig, tasks: int) -> Finding | None:
    group, batch = config.num_generations, config.generation_batch_size
    if batch <= tasks * group:
        return None
    return Finding(
        "trl-batch-exceeds-dataset",
        "warning",
        f"Your GRPOConfig's generation_batch_size of {batch} needs {counted(batch // group, 'task')} at "
        f"num_generations={group}, and the data holds {tasks}. TRL alone would run zero steps; here each step holds "
        "each task once.",
        f"These work: per_device_train_batch_size=1, generation_batch_size={tasks * group}, "
        f"gradient_accumulation_steps={tasks * group}.",
    )


def updates_per_step(config: GRPOConfig) -> int:
    return int(config.num_iterations * config.steps_per_generation // config.gradient_accumulation_steps)


def _tool_limits(recipe: Recipe, own: OwnConfig) -> dict[str, dict[str, Any]]:
    """TRL bounds all of an episode's turns and results by max_completion_length, and their number only if asked."""
    env, rounds = recipe.env, own.config.max_tool_calling_iterations
    if env is None or not env.is_native:
        if rounds is not None:
            raise InputError("max_tool_calling_iterations acts on native tools alone. Use env.max_turns.")
        return {}
    tokens = own.config.max_completion_length
    limits = {"max_tool_rounds": rounds, "max_episode_tokens": tokens, "max_turns": MAX_TURNS if tokens else None}
    return {
        "env": {key: value for key, value in limits.items() if value is not None and key not in env.model_fields_set}
    }


def _as_recipe(recipe: Recipe, config: GRPOConfig) -> dict[str, dict[str, Any]]:
    # TRL's other losses have no name here. It computes them all the same, and the plan shows the nearest.
    clipping, averaging = {name: pair for pair, name in TRL_LOSS_TYPES.items()}.get(config.loss_type, ("hard", "token"))
    is_gdpo = config.multi_objective_aggregation == "normalize_then_sum" or recipe.algorithm.aggregation != "sum"
    clip_high = config.epsilon if config.epsilon_high is None else config.epsilon_high
    return {
        "data": {
            "shuffle": bool(config.shuffle_dataset),
            "chat_template_args": config.chat_template_kwargs or recipe.data.chat_template_args,
        },
        "batch": {
            "prompts_per_step": config.generation_batch_size // config.num_generations,
            "group_size": config.num_generations,
            "updates_per_step": updates_per_step(config),
            "epochs_per_step": config.num_iterations,
        },
        "sampling": {
            "max_new_tokens": config.max_completion_length or recipe.sampling.max_new_tokens,
            "temperature": config.temperature,
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
        },
        "algorithm": {
            "preset": "grpo",  # every key is set, so a preset would only be a name
            "clipping": clipping,
            "averaging": averaging,
            "ratio": config.importance_sampling_level,
            "clip_low": 1.0 if clipping == "weight" else config.epsilon,
            "clip_high": clip_high - (clipping == "weight"),
            "dual_clip": config.delta if clipping == "hard" else None,
            "kl_coef": config.beta,
            "kl_estimator": "k3",
            "kl_times_ratio": config.use_bias_correction_kl and not recipe.algorithm.kl_in_reward,
            "entropy_coef": config.entropy_coef,
            "importance_sampling": "none",
            "scaling": "batch" if is_gdpo else config.scale_rewards,
            "aggregation": "normalize-then-sum" if is_gdpo else "sum",
            "mask_truncated": config.mask_truncated_completions,
        },
        "optimizer": {
            "lr": config.learning_rate,
            "betas": (config.adam_beta1, config.adam_beta2),
            "eps": config.adam_epsilon,
            "weight_decay": config.weight_decay,
            "max_grad_norm": config.max_grad_norm or None,
        },
    }


def _sets_length(recipe: Recipe, own: OwnConfig) -> bool:
    if own.config.max_steps > 0 or "num_train_epochs" in own.named:
        return True
    return own.is_whole and not recipe.run.model_fields_set & {"steps", "epochs"}


def _where_it_decides(recipe: Recipe, own: OwnConfig) -> dict[str, dict[str, Any]]:
    """What TRL cannot say exactly as a recipe does is taken over only if the user has set it."""
    config, updates = own.config, updates_per_step(own.config)
    sections: dict[str, dict[str, Any]] = {"model": {}, "memory": {}, "optimizer": {}, "run": {}}
    if own.decides("bf16"):
        sections["model"]["dtype"] = (
            "bfloat16" if config.bf16 else "float64" if recipe.model.dtype == "float64" else "float32"
        )
    if own.decides("use_cpu") and config.use_cpu:
        sections["model"]["device"] = "cpu"
    if own.decides(*BATCH_SIZES):
        sections["memory"]["update_micro_batch"] = config.per_device_train_batch_size
    if own.decides(*CHECKPOINTING):
        sections["memory"]["gradient_checkpointing"] = any(getattr(config, name, False) for name in CHECKPOINTING)
    if own.decides_schedule:  # TRL then follows its own, and this is the nearest that a recipe can name
        name = getattr(config.lr_scheduler_type, "value", config.lr_scheduler_type)
        schedule = next((ours for ours in ("constant", "cosine") if name.startswith(ours)), "linear")
        sections["optimizer"] = {
            "schedule": schedule,
            "warmup_steps": int(config.warmup_steps) // updates,
            "warmup_share": config.warmup_steps if config.warmup_steps < 1 else 0.0,
            "final_lr_share": 0.0,
        }
    if _sets_length(recipe, own):
        steps = math.ceil(config.max_steps / updates) if config.max_steps > 0 else None
        sections["run"] = {"steps": steps} | ({} if steps else {"epochs": config.num_train_epochs})
    if own.decides("seed"):
        sections["run"]["seed"] = config.seed
    if "save_steps" in own.named and config.save_steps >= 1:
        sections["run"]["save_every"] = math.ceil(config.save_steps / updates)
    if "save_total_limit" in own.named and config.save_total_limit:
        sections["run"]["keep_last"] = config.save_total_limit
    if "output_dir" in own.named and recipe.run.output is None:
        sections["run"]["output"] = os.path.abspath(config.output_dir)  # noqa: PTH100 - as a recipe's paths are
    return sections


def _surprises(config: GRPOConfig) -> list[Finding]:
    updates, parts = updates_per_step(config), config.steps_per_generation
    per_update = config.per_device_train_batch_size * config.gradient_accumulation_steps
    rules = [
        (
            per_update < config.num_generations,
            "trl-updates-split-groups",
            f"Your GRPOConfig makes {updates} updates a step, of {counted(per_update, 'rollout')} each, "
            "which is less than a group.",
            f"For one update, set gradient_accumulation_steps={parts}.",
        ),
        (
            config.max_steps > 0 and config.max_steps % updates != 0,
            "trl-steps-rounded",
            f"max_steps counts updates, and {config.max_steps} would stop inside a step of {updates}. "
            "That step is finished.",
            f"Set max_steps to a multiple of {updates}.",
        ),
    ]
    return [Finding(rule, "warning", message, fix) for applies, rule, message, fix in rules if applies]
