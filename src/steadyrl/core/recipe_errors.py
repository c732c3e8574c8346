"""Turns pydantic's complaints into messages that give the place, the value and the fix."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from steadyrl.core.errors import InputError
from steadyrl.core.fields import Section
from steadyrl.core.findings import Refusal
from steadyrl.core.judge import JudgeArgs
from steadyrl.core.recipe import Recipe, RewardModelArgs
from steadyrl.core.text import excerpt

# Other trainers' names for our settings, which spelling alone would not find.
_PEER_KEYS = {
    "learning_rate": "optimizer.lr",
    "num_generations": "batch.group_size",
    "n": "batch.group_size",
    "batch_size": "batch.prompts_per_step",
    "rollout_batch_size": "batch.prompts_per_step",
    "num_iterations": "batch.epochs_per_step",
    "ppo_epochs": "batch.epochs_per_step",
    "per_device_train_batch_size": "memory.update_micro_batch",
    "max_completion_length": "sampling.max_new_tokens",
    "max_response_length": "sampling.max_new_tokens",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "beta": "algorithm.kl_coef",
    "max_steps": "run.steps",
    "output_dir": "run.output",
    "r": "model.lora.rank",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "test": "data.eval",
    "validation": "data.eval",
    "image_key": "data.image_column",
    "image_dir": "data.image_folder",
    "environment": "env",
    "optimizer.epsilon": "optimizer.eps",
    "eval.steps": "eval.every",
    "eval.batch_size": "memory.sampling_batch",
    "min_lr": "optimizer.final_lr_share",
    "logging_steps": "run.show_every",
    "stop": "sampling.stop_strings",
    "stop_sequences": "sampling.stop_strings",
    "stop_words": "sampling.stop_strings",
    "stop_token_ids": "sampling.stop_tokens",
    "max_tokens": "sampling.max_new_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "warmup_ratio": "optimizer.warmup_share",
    "lr_scheduler_type": "optimizer.schedule",
    "scheduler": "optimizer.schedule",
    "gradient_accumulation_steps": "batch.prompts_per_step",
    "num_train_epochs": "run.epochs",
    "save_steps": "run.save_every",
    "save_total_limit": "run.keep_last",
    "eval_steps": "eval.every",
    "report_to": "run.trackers",
    "log_completions": "run.shown_completions",
    "hub_model_id": "run.push_to_hub",
    "loss_type": "algorithm.preset",
    "scale_rewards": "algorithm.scaling",
    "mask_truncated_completions": "algorithm.mask_truncated",
    "chat_template_kwargs": "data.chat_template_args",
    "enable_thinking": "data.chat_template_args.enable_thinking",
    "reward_funcs": "rewards",
    "reward_weights": "rewards.N.weight",
    "peft_config": "model.lora",
    "lora_alpha": "model.lora.alpha",
    "target_modules": "model.lora.targets",
    "dropout": "model.lora.options.lora_dropout",
    **{name: f"model.lora.options.{name}" for name in ("lora_dropout", "use_dora", "use_rslora", "modules_to_save")},
    **dict.fromkeys(("bf16", "fp16", "torch_dtype"), "model.dtype"),
    "multi_objective_aggregation": "algorithm.aggregation",
    "use_kl_in_reward": "algorithm.kl_in_reward",
    "warm_start.learning_rate": "warm_start.lr",
    "warm_start.batch_size": "warm_start.demonstrations_per_step",
    "warm_start.epochs": "warm_start.steps",
    "teacher.url": "teacher.server",
    "teacher.model": "teacher.name",
    "sft": "warm_start",
    "distillation": "teacher",
    "processing_class": "the argument tokenizer=",
}
_RULES = {
    "missing": "missing-key",
    "too_short": "missing-key",
    "extra_forbidden": "unknown-key",
    "invalid_key": "unknown-key",
}
_EXAMPLES = {
    "model": "model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}",
    "model.lora": "lora: {rank: 16, alpha: 32}",
    "data": "data: {train: tasks.jsonl}",
    "env": "env: {name: env.py:MyEnv}",
    "warm_start": "warm_start: {data: demonstrations.jsonl}",
    "teacher": "teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}",
    "rewards": "rewards: [rewards.py:score]",
}


def recipe_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[str]:
    """Every dotted key of a recipe, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from recipe_keys(kind, f"{prefix}{name}.")


def refusals(error: ValidationError, given: Mapping[str, Any]) -> list[Refusal]:
    found = []
    for problem in (problem for problem in error.errors() if not _is_an_echo(problem, given)):
        key = ".".join(map(str, problem["loc"]))
        rule = _RULES.get(problem["type"], "invalid-value")
        if problem["type"] == "value_error" and isinstance(problem["input"], dict):  # a section's keys disagree
            rule = "conflict"
        found.append(Refusal(rule, key, _describe(key, problem)))
    return found


def explain(error: ValidationError, given: Mapping[str, Any], places: Mapping[str, str]) -> InputError:
    """`places` says where each dotted key was set; its empty key names the recipe as a whole."""
    lines = []
    for refusal in refusals(error, given)[:10]:
        path = refusal.key.split(".")
        keys = (".".join(path[:length]) for length in range(len(path), -1, -1))
        lines.append(next((f"{places[key]}: " for key in keys if key in places), "") + refusal.message)
    return InputError("\n".join(lines))


def _is_an_echo(problem: ErrorDetails, given: Mapping[str, Any]) -> bool:
    """Whether pydantic only repeats another complaint: an inherited value, or a list emptied of its bad items."""
    if problem["loc"] == ("algorithm", "clip_high"):
        return given["algorithm"].get("clip_high") is None
    return problem["type"] == "too_short" and bool(problem["input"])


def _describe(key: str, problem: ErrorDetails) -> str:
    kind, value = problem["type"], problem["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        return f"unknown key {key}. {_suggest(key)}"
    if kind in ("missing", "too_short"):
        example = None if ".args." in key else _EXAMPLES.get(key.partition(".")[0])
        return f"{key} is missing. Add it" + (f", as in `{example}`." if example else ".")
    if kind == "model_type":
        shown = (
            excerpt(value) if isinstance(value, str | int | float | list | None) else f"of type {type(value).__name__}"
        )
        example = f", as in `{_EXAMPLES[key]}`" if key in _EXAMPLES else ""
        return f"{key} is {shown}, but should hold `key: value` settings{example}."
    reason = problem["msg"].removeprefix("Value error, ")
    if not (reason := reason.removeprefix("Input ").removeprefix("String ")).startswith("should"):
        return f"{key}: {reason}."
    return f"{key} is {excerpt(value)}, but {reason}."


def _suggest(key: str) -> str:
    known = list(recipe_keys())
    parent, _, leaf = ".".join(part for part in key.lower().split(".") if not part.isdecimal()).rpartition(".")
    if parent == "rewards.args":
        judge, model = (", ".join(kind.model_fields) for kind in (JudgeArgs, RewardModelArgs))
        return f"A judge takes {judge}. A reward model takes {model}."
    siblings = {name.rpartition(".")[2]: name for name in known if name.rpartition(".")[0] == parent}
    anywhere = {name.rpartition(".")[2]: name for name in reversed(known)} | _PEER_KEYS
    if f"{parent}.{leaf}" in _PEER_KEYS:
        return f"Did you mean {_PEER_KEYS[f'{parent}.{leaf}']}?"
    if leaf == "name":  # several sections have one, and each means something else
        return f"The keys here are: {', '.join(siblings)}."
    if leaf == "args" and not parent:
        return "A GRPOConfig goes in the argument trl_config=."
    # A key that only looks alike, as top_p does to stop, would mislead. So a weaker likeness must share a whole word.
    related = {name: key for name, key in siblings.items() if set(name.split("_")) & set(leaf.split("_"))}
    for names, cutoff in ((siblings, 0.85), (anywhere, 1.0), (siblings, 0.75), (related, 0.5), (anywhere, 0.8)):
        near = difflib.get_close_matches(leaf, names, n=1, cutoff=cutoff)
        if near:
            return f"Did you mean {names[near[0]]}?"
    return f"The keys here are: {', '.join(siblings)}."
