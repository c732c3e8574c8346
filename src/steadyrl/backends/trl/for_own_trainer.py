"""Reads a GRPOConfig into a recipe for steadyrl's own trainer. What that trainer would not do is refused or said."""

import math
from pathlib import Path
from typing import Any

from steadyrl.backends.trl.adoption import adopt, updates_per_step
from steadyrl.backends.trl.options import surroundings
from steadyrl.backends.trl.own_config import OwnConfig, altered, parse_config, refuse
from steadyrl.core.algorithm import TRL_LOSS_TYPES
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Recipe
from steadyrl.core.text import excerpt

_LACKING = "steadyrl's trainer does not have it"
_REFUSED = {
    **dict.fromkeys(
        ("sync_ref_model", "top_entropy_quantile", "use_adaptive_entropy", "neftune_noise_alpha"), _LACKING
    ),
    **dict.fromkeys(("off_policy_mask_threshold", "router_aux_loss_coef"), _LACKING),
    **dict.fromkeys(("optim_args", "optim_target_modules"), _LACKING),
    **dict.fromkeys(("fsdp", "deepspeed"), "run.devices and memory.shard spread a run over devices"),
    "repetition_penalty": "the loss would not see the distribution that was sampled",
    "vllm_structured_outputs_regex": "sampling.constraint constrains replies",
    "load_best_model_at_end": "the run folder's `best` links to that checkpoint",
    "resume_from_checkpoint": "resume=True continues a run",
    "hub_revision": "the model is pushed to the main branch",
}
_SCHEDULES = {
    "linear": "linear",
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    **dict.fromkeys(("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr"), "cosine"),
}
_HUB_KEYS = {"revision", "trust_remote_code"}
_KNOWN_KEYS = {
    "generation_kwargs": {"stop_strings", "stop"},
    "lr_scheduler_kwargs": {"min_lr", "min_lr_rate"},
    "model_init_kwargs": {"dtype", "torch_dtype", "attn_implementation", "device_map", "use_cache"} | _HUB_KEYS,
}
_FIXES = {"quantization_config": "Set model.quantization: nf4 in its place."}
_TRACKERS = ("tensorboard", "wandb", "mlflow")
SHOWN_COMPLETIONS = 4


def recipe_with_config(recipe: Recipe, given: Any) -> tuple[Recipe, list[Finding]]:
    own = parse_config(given, recipe, surroundings(recipe), _refuse_unnamed_loss)
    refuse(own.config, _REFUSED, _problems(own.config, recipe))
    adopted, findings = adopt(recipe, own, _learning(recipe, own), _bookkeeping(own))
    weights = own.config.reward_weights or [reward.weight for reward in adopted.rewards]
    rewards = (one.model_copy(update={"weight": float(w)}) for one, w in zip(adopted.rewards, weights, strict=True))
    return adopted.model_copy(update={"rewards": tuple(rewards)}), [*findings, *_differences(own.config)]


def _refuse_unnamed_loss(recipe: Recipe) -> None:
    if (recipe.algorithm.clipping, recipe.algorithm.averaging) not in TRL_LOSS_TYPES:
        raise InputError(
            "A GRPOConfig has no name for the recipe's clipping and averaging. Put its settings in the recipe."
        )


def _name(choice: Any) -> str:
    return str(getattr(choice, "value", choice))


def _problems(config: Any, recipe: Recipe) -> list[str]:
    problems = [
        f"{name} has {key}, which steadyrl's trainer does not read. {_FIXES.get(key, 'Remove it.')}"
        for name, known in _KNOWN_KEYS.items()
        for key in getattr(config, name) or ()
        if key not in known
    ]
    if "adamw" not in _name(config.optim) or _name(config.optim).startswith(("galore", "apollo", "schedule", "stable")):
        problems.append(f"optim is {_name(config.optim)}, but steadyrl's trainer has only AdamW. Remove it.")
    if _name(config.lr_scheduler_type) not in _SCHEDULES:
        problems.append(
            f"lr_scheduler_type is {_name(config.lr_scheduler_type)}. Choose from: {', '.join(_SCHEDULES)}."
        )
    if config.hub_token:
        problems.append("hub_token is set, but a run saves its settings. Put the token in HF_TOKEN.")
    if config.loss_type == "vespo":
        problems.append(
            "loss_type is vespo, which steadyrl's trainer does not have. Choose another, or the trainer trl."
        )
    if config.reward_weights and len(config.reward_weights) != len(recipe.rewards):
        problems.append(f"reward_weights has {len(config.reward_weights)} weights for {len(recipe.rewards)} rewards.")
    return problems


def _learning(recipe: Recipe, own: OwnConfig) -> dict[str, dict[str, Any]]:
    """What TRL's own loop would do itself, or cannot do."""
    config, generation = own.config, own.config.generation_kwargs or {}
    sampling = {
        name: getattr(config, name) or 0 if name in own.named else getattr(recipe.sampling, name)
        for name in ("top_p", "top_k", "min_p")
    }
    sampling["stop_strings"] = generation.get("stop_strings") or generation.get("stop") or recipe.sampling.stop_strings
    algorithm = recipe.algorithm.model_dump(include={"importance_sampling", "kl_estimator"})
    algorithm |= {"soft_tau_positive": config.sapo_temperature_pos, "soft_tau_negative": config.sapo_temperature_neg}
    algorithm["entropy_coef"] = config.entropy_coef if "entropy_coef" in own.named else recipe.algorithm.entropy_coef
    model: dict[str, Any] = {"trust_remote_code": config.trust_remote_code or recipe.model.trust_remote_code}
    model |= {key: value for key, value in (config.model_init_kwargs or {}).items() if key in _HUB_KEYS}
    if config.fp16:
        model["dtype"] = "float16"
    optimizer: dict[str, Any] = {"name": "adamw-8bit"} if _name(config.optim).endswith("8bit") else {}
    if own.decides_schedule:
        schedule, extra = _name(config.lr_scheduler_type), config.lr_scheduler_kwargs or {}
        warmup = 0 if schedule == "constant" else config.warmup_steps  # below 1, it is a share of the run
        optimizer |= {
            "schedule": _SCHEDULES[schedule],
            "warmup_steps": math.ceil(warmup / updates_per_step(config)) if warmup >= 1 else 0,
            "warmup_share": warmup if warmup < 1 else 0.0,
            "final_lr_share": extra["min_lr"] / config.learning_rate
            if "min_lr" in extra
            else extra.get("min_lr_rate", 0),
        }
    return {"sampling": sampling, "algorithm": algorithm, "model": model, "optimizer": optimizer}


def _bookkeeping(own: OwnConfig) -> dict[str, dict[str, Any]]:
    config, updates = own.config, updates_per_step(own.config)
    run: dict[str, Any] = {}
    evaluation: dict[str, Any] = {}
    trackers = [name for name in config.report_to if name in _TRACKERS]
    if trackers:
        run["trackers"] = trackers
    if config.log_completions:
        run["shown_completions"] = config.num_completions_to_print or SHOWN_COMPLETIONS
        run["show_every"] = max(1, math.ceil(config.logging_steps / updates))
    if config.push_to_hub:
        run["push_to_hub"] = config.hub_model_id or Path(config.output_dir).name
        run["hub_private"] = config.hub_private_repo is not False
    if _name(config.save_strategy) == "no":
        run["save_every"] = 0
    if _name(config.eval_strategy) == "steps" and config.eval_steps >= 1:
        evaluation["every"] = math.ceil(config.eval_steps / updates)
    if config.num_generations_eval:
        evaluation["samples_per_task"] = config.num_generations_eval
    return {"run": run, "eval": evaluation}


def _differences(config: Any) -> list[Finding]:
    unknown_trackers = [name for name in config.report_to if name not in _TRACKERS]
    by_epoch = [name for name in ("eval_strategy", "save_strategy") if _name(getattr(config, name)) == "epoch"]
    rules = [
        (config.use_vllm, "use_vllm is ignored: steadyrl's own engine samples. To use a server, set vllm."),
        ("4bit" in _name(config.optim), f"optim is {_name(config.optim)}, but AdamW's state is kept in float32 here."),
        ("paged" in _name(config.optim), f"optim is {_name(config.optim)}, but its state is never paged to the host."),
        (config.loss_type == "bnpo", "bnpo depends on the micro-batch size, so the loss is averaged as under dapo."),
        (unknown_trackers, f"report_to has {excerpt(unknown_trackers)}, which steadyrl does not write to."),
        (by_epoch, f"{' and '.join(by_epoch)}: epoch is ignored. Set eval.every and run.save_every, in steps."),
        ("data_seed" in altered(config), "data_seed is ignored: the order of the tasks follows seed."),
    ]
    return [
        Finding("trl-config-differs", "warning", f"Your GRPOConfig: {message}") for holds, message in rules if holds
    ]
