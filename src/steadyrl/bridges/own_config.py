"""A user's own GRPOConfig: checked first, then read into the recipe, so that the printed plan is what TRL does."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from trl import GRPOConfig

from steadyrl.bridges.derived_config import loss_arguments, refuse_inexpressible
from steadyrl.core.algorithm import TRL_LOSS_TYPES
from steadyrl.core.errors import InputError, did_you_mean, first_line
from steadyrl.core.fields import flatten
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Recipe
from steadyrl.core.recipe_errors import explain
from steadyrl.core.text import counted, excerpt, read_text
from steadyrl.core.yaml_text import parse_yaml

CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")  # before and after transformers renamed it
_BATCH_SIZES = (
    "per_device_train_batch_size",
    "generation_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
)
_SAMPLING = "steadyrl's sampler makes the rollouts on both paths"
_UNCORRECTED = "TRL's loss would not see the distribution that was sampled"
# Settings that would have no effect, or a wrong one, unless they are left at their defaults.
_REFUSED = {
    **dict.fromkeys(("use_vllm", "use_transformers_continuous_batching", "generation_kwargs"), _SAMPLING),
    **dict.fromkeys(("top_k", "top_p", "min_p", "repetition_penalty"), _UNCORRECTED),
    **dict.fromkeys(("fsdp", "deepspeed"), "the bridge runs on one device"),
    "fp16": "float16 is not supported; use bf16",
    "model_init_kwargs": "the recipe's model section loads the model",
    "reward_weights": "each of the recipe's rewards has its own weight",
    "multi_objective_aggregation": "the recipe's rewards are summed",
    "max_tool_calling_iterations": "env.max_turns limits an episode",
    "sync_ref_model": "the reference is always the starting policy",
    "neftune_noise_alpha": _UNCORRECTED,
    "eval_strategy": "the recipe's eval section runs evaluations",
    "eval_on_start": "the recipe's eval section runs evaluations",
    "log_completions": "the run folder's episodes hold them",
    "resume_from_checkpoint": "--resume continues a run",
}
_BOOKKEEPING = re.compile(r"(.*_)?(output|logging|log|save|report|hub|token|run|tqdm|project)(_.*)?|max_steps|.*epochs")


def read_config(given: Any, recipe: Recipe, surroundings: Mapping[str, Any]) -> GRPOConfig:
    """A GRPOConfig as it is, or one made from a dict or a YAML file of arguments and, for the rest, the recipe."""
    if isinstance(given, GRPOConfig):
        return given
    source = "trl_config"
    if isinstance(given, str | os.PathLike):
        source = os.fspath(given)
        given = parse_yaml(read_text(Path(source)), source).value
    if not isinstance(given, Mapping):
        raise InputError(f"{source} should be a trl.GRPOConfig, or hold its arguments as `key: value` settings.")
    known = [field.name for field in dataclasses.fields(GRPOConfig)]
    if (unknown := next((str(key) for key in given if key not in known), None)) is not None:
        raise InputError(f"{source}: GRPOConfig has no argument {unknown}. {did_you_mean(unknown, known)}")
    refuse_inexpressible(recipe)
    try:
        return GRPOConfig(**{**surroundings, **_from_recipe(recipe, given), **given})
    except Exception as error:
        raise InputError(f"{source}: TRL refuses this GRPOConfig: {first_line(error)}") from None


def _from_recipe(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's batch sizes make sense only together, so naming one of them leaves the others at TRL's defaults."""
    batch, optimizer = recipe.batch, recipe.optimizer
    updates = batch.updates_per_step or batch.epochs_per_step
    arguments = loss_arguments(recipe) | {
        "num_generations": batch.group_size,
        "num_iterations": batch.epochs_per_step,
        CHECKPOINTING[hasattr(GRPOConfig, CHECKPOINTING[1])]: recipe.memory.gradient_checkpointing,
        "lr_scheduler_type": "constant_with_warmup" if optimizer.schedule == "constant" else optimizer.schedule,
        "warmup_steps": optimizer.warmup_steps * updates,
    }
    changes_cispo = (given.get("loss_type", arguments["loss_type"]) == "cispo") != (arguments["loss_type"] == "cispo")
    if changes_cispo:  # it reads the clip range differently
        del arguments["epsilon"], arguments["epsilon_high"]
    elif arguments["epsilon_high"] == arguments["epsilon"]:
        del arguments["epsilon_high"]  # so that it follows a given epsilon
    if not given.keys() & _BATCH_SIZES:
        rollouts = batch.prompts_per_step * given.get("num_generations", batch.group_size)
        per_update = max(1, rollouts * batch.epochs_per_step // updates)
        arguments |= dict(zip(_BATCH_SIZES, (1, rollouts, per_update, None), strict=True))
    return arguments


def altered(config: GRPOConfig) -> dict[str, Any]:
    """Its plain settings that are not at their defaults."""
    values = config.to_dict()
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return {
        name: value
        for name, value in values.items()
        if name in defaults and defaults[name] is not dataclasses.MISSING and value != defaults[name]
        if value or defaults[name]
    }


def learning_settings(config: GRPOConfig) -> dict[str, Any]:
    values = {name: value for name, value in altered(config).items() if isinstance(value, str | int | float)}
    return {f"trl_config.{name}": value for name, value in values.items() if not _BOOKKEEPING.fullmatch(name)}


def adopt(recipe: Recipe, config: GRPOConfig) -> tuple[Recipe, list[Finding]]:
    """The recipe with all that the config decides, and what is worth saying about that."""
    _refuse(config)
    values = recipe.model_dump()
    for section, settings in _as_recipe(recipe, config).items():
        values[section] |= settings
    try:
        adopted = Recipe.model_validate(values)
    except ValidationError as error:
        raise explain(error, values, {"": "your GRPOConfig"}) from None
    before, after = flatten(recipe.model_dump(exclude_unset=True)), flatten(adopted.model_dump())
    replaced = [f"{key} {excerpt(old)} -> {excerpt(after[key])}" for key, old in before.items()
                if not key.startswith("rewards") and key in after and old != after[key]]  # fmt: skip
    notes = (
        [Finding("trl-config-wins", "note", f"Your GRPOConfig replaces: {'; '.join(replaced)}.")] if replaced else []
    )
    return adopted, [*notes, *_surprises(config)]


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


def _refuse(config: GRPOConfig) -> None:
    values = altered(config)
    problems = [
        f"{name} is {excerpt(values[name])}, but {why}. Remove it." for name, why in _REFUSED.items() if name in values
    ]
    if config.max_steps == 0 or (config.max_steps < 0 and config.num_train_epochs <= 0):
        name = "max_steps" if config.max_steps == 0 else "num_train_epochs"
        problems.append(f"{name} is {getattr(config, name)}, so TRL would run zero steps. Raise it.")
    accumulation, parts = config.gradient_accumulation_steps, config.steps_per_generation
    if accumulation < 1 or parts % accumulation:
        problems.append(
            f"gradient_accumulation_steps is {accumulation} and a generation has {parts} micro-batches, so an update "
            f"would straddle two generations. Set it to {parts} for one update a step."
        )
    if problems:
        raise InputError("\n".join(f"Your GRPOConfig: {problem}" for problem in problems))


def _updates_per_step(config: GRPOConfig) -> int:
    return int(config.num_iterations * config.steps_per_generation // config.gradient_accumulation_steps)


def _as_recipe(recipe: Recipe, config: GRPOConfig) -> dict[str, dict[str, Any]]:
    # TRL's other losses have no name here. It computes them all the same, and the plan shows the nearest.
    clipping, averaging = {name: pair for pair, name in TRL_LOSS_TYPES.items()}.get(config.loss_type, ("hard", "token"))
    clip_high = config.epsilon if config.epsilon_high is None else config.epsilon_high
    steps = math.ceil(config.max_steps / _updates_per_step(config)) if config.max_steps > 0 else None
    own_length = steps or "num_train_epochs" in altered(config) or not recipe.run.model_fields_set & {"steps", "epochs"}
    schedule = getattr(config.lr_scheduler_type, "value", config.lr_scheduler_type)
    dtype = "bfloat16" if config.bf16 else "float64" if recipe.model.dtype == "float64" else "float32"
    return {
        "model": {"dtype": dtype, "device": "cpu" if config.use_cpu else recipe.model.device},
        "data": {
            "shuffle": bool(config.shuffle_dataset),
            "chat_template_args": config.chat_template_kwargs or recipe.data.chat_template_args,
        },
        "batch": {
            "prompts_per_step": config.generation_batch_size // config.num_generations,
            "group_size": config.num_generations,
            "updates_per_step": _updates_per_step(config),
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
            "clipping": clipping,
            "averaging": averaging,
            "ratio": config.importance_sampling_level,
            "clip_low": 1.0 if clipping == "weight" else config.epsilon,
            "clip_high": clip_high - (clipping == "weight"),
            "dual_clip": config.delta if clipping == "hard" else None,
            "kl_coef": config.beta,
            "kl_estimator": "k3",
            "kl_times_ratio": config.use_bias_correction_kl,
            "entropy_coef": config.entropy_coef,
            "importance_sampling": "none",
            "scaling": config.scale_rewards,
            "mask_truncated": config.mask_truncated_completions,
        },
        "optimizer": {
            "lr": config.learning_rate,
            "betas": (config.adam_beta1, config.adam_beta2),
            "eps": config.adam_epsilon,
            "weight_decay": config.weight_decay,
            "max_grad_norm": config.max_grad_norm or None,
            # TRL follows its own schedule, and this is the nearest that a recipe can name.
            "schedule": next((name for name in ("constant", "cosine") if schedule.startswith(name)), "linear"),
            "warmup_steps": int(config.warmup_steps) // _updates_per_step(config),
            "final_lr_share": 0.0,
        },
        "memory": {
            "update_micro_batch": config.per_device_train_batch_size,
            "gradient_checkpointing": any(getattr(config, name, False) for name in CHECKPOINTING),
        },
        "run": {"seed": config.seed, **({"steps": steps, "epochs": config.num_train_epochs} if own_length else {})},
    }


def _surprises(config: GRPOConfig) -> list[Finding]:
    updates, parts = _updates_per_step(config), config.steps_per_generation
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
