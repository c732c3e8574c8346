"""A user's own GRPOConfig: read from an object, a dict or a file, and checked before anything runs."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import GRPOConfig

from steadyrl.backends.trl.derived_config import derive_arguments, loss_arguments, refuse_inexpressible
from steadyrl.backends.trl.options import OWN_CONFIG_KEY
from steadyrl.core.algorithm import TRL_LOSS_TYPES
from steadyrl.core.errors import InputError, did_you_mean, first_line
from steadyrl.core.plan import make_plan
from steadyrl.core.recipe import Recipe
from steadyrl.core.text import excerpt, read_text
from steadyrl.core.yaml_text import parse_yaml

CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")  # before and after transformers renamed it
BATCH_SIZES = (
    "per_device_train_batch_size",
    "generation_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
)
_LOSS_TYPES = (*TRL_LOSS_TYPES.values(), "bnpo", "vespo")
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
    "sync_ref_model": "the reference is always the starting policy",
    "neftune_noise_alpha": _UNCORRECTED,
    "eval_strategy": "the recipe's eval section runs evaluations",
    "eval_on_start": "the recipe's eval section runs evaluations",
    "log_completions": "the run folder's episodes hold them",
    "push_to_hub": "run.push_to_hub pushes the trained model",
    "resume_from_checkpoint": "--resume continues a run",
}
_BOOKKEEPING = re.compile(r"(.*_)?(output|logging|log|save|report|hub|token|run|tqdm|project)(_.*)?|max_steps|.*epochs")


@dataclass(frozen=True)
class OwnConfig:
    config: GRPOConfig
    named: Mapping[str, Any]  # what the user is known to have set
    is_whole: bool  # a GRPOConfig object, whose defaults count as choices too

    def decides(self, *names: str) -> bool:
        return self.is_whole or not self.named.keys().isdisjoint(names)

    @property
    def decides_schedule(self) -> bool:
        return self.decides("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")

    @property
    def learning_settings(self) -> dict[str, Any]:
        plain = {name: value for name, value in self.named.items() if isinstance(value, str | int | float)}
        chosen = {
            f"{OWN_CONFIG_KEY}.{name}": value for name, value in plain.items() if not _BOOKKEEPING.fullmatch(name)
        }
        return {OWN_CONFIG_KEY: "given"} | chosen

    def has_output(self, folder: str) -> bool:
        return Path(self.config.output_dir).absolute() == Path(folder)


def read_config(given: Any, recipe: Recipe, surroundings: Mapping[str, Any]) -> OwnConfig:
    """For TRL's trainer."""
    own = parse_config(given, recipe, surroundings, refuse_inexpressible)
    has_bonus = own.config.entropy_coef or own.config.use_adaptive_entropy
    problem = "TRL adds its entropy bonus once for each pass, so it would grow with the turns. Remove it."
    refuse(own.config, _REFUSED, [problem] if recipe.env and has_bonus else [])
    return own


def parse_config(
    given: Any, recipe: Recipe, surroundings: Mapping[str, Any], check: Callable[[Recipe], None]
) -> OwnConfig:
    """A GRPOConfig as it is, or one made from a dict or a YAML file of arguments and, after `check`, the recipe."""
    if isinstance(given, GRPOConfig):
        return OwnConfig(given, altered(given), is_whole=True)
    named, source = _arguments(given)
    check(recipe)
    try:
        config = GRPOConfig(**{**surroundings, **_from_recipe(recipe, named), **named})
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{source}: TRL refuses this GRPOConfig: {first_line(error)}") from None
    return OwnConfig(config, named, is_whole=False)


def _arguments(given: Any) -> tuple[Mapping[str, Any], str]:
    source = "trl_config"
    if isinstance(given, str | os.PathLike):
        source = os.fspath(given)
        given = parse_yaml(read_text(Path(source)), source).value
    if not isinstance(given, Mapping):
        raise InputError(f"{source} should be a trl.GRPOConfig, or hold its arguments as `key: value` settings.")
    known = [field.name for field in dataclasses.fields(GRPOConfig)]
    unknown = next((str(key) for key in given if key not in known), None)
    if unknown is not None:
        hint = (
            "Set data.max_prompt_tokens in the recipe."
            if unknown == "max_prompt_length"
            else did_you_mean(unknown, known)
        )
        raise InputError(f"{source}: GRPOConfig has no argument {unknown}. {hint}")
    return given, source


def _from_recipe(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    batch, optimizer = recipe.batch, recipe.optimizer
    sizes = {"group_size": given.get("num_generations", batch.group_size)}
    sizes["epochs_per_step"] = given.get("num_iterations", batch.epochs_per_step)
    if given.keys() & BATCH_SIZES:  # they make sense only together, so the others stay at TRL's defaults
        arguments = loss_arguments(recipe) | {
            "num_generations": sizes["group_size"],
            "num_iterations": sizes["epochs_per_step"],
        }
    else:
        resized = recipe.changed(batch=sizes)
        arguments = derive_arguments(resized, make_plan(resized, batch.prompts_per_step)) | {"max_steps": -1}
    updates = batch.updates_per_step or batch.epochs_per_step
    arguments["lr_scheduler_type"] = "constant_with_warmup" if optimizer.schedule == "constant" else optimizer.schedule
    arguments["warmup_steps"] = optimizer.warmup_steps * updates or optimizer.warmup_share
    changes_cispo = (given.get("loss_type", arguments["loss_type"]) == "cispo") != (arguments["loss_type"] == "cispo")
    if changes_cispo:  # it reads the clip range differently
        del arguments["epsilon"], arguments["epsilon_high"]
    elif arguments["epsilon_high"] == arguments["epsilon"]:
        del arguments["epsilon_high"]  # so that it follows a given epsilon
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


def refuse(config: GRPOConfig, reasons: Mapping[str, str], other_problems: Sequence[str]) -> None:
    """`reasons` has the settings that must be left at their defaults."""
    values = altered(config)
    problems = [
        f"{name} is {excerpt(values[name])}, but {why}. Remove it." for name, why in reasons.items() if name in values
    ]
    problems += other_problems
    if config.max_steps == 0 or (config.max_steps < 0 and config.num_train_epochs <= 0):
        name = "max_steps" if config.max_steps == 0 else "num_train_epochs"
        problems.append(f"{name} is {getattr(config, name)}, so TRL would run zero steps. Raise it.")
    if config.loss_type not in _LOSS_TYPES:
        problems.append(f"loss_type is {excerpt(config.loss_type)}. {did_you_mean(str(config.loss_type), _LOSS_TYPES)}")
    accumulation, parts = config.gradient_accumulation_steps, config.steps_per_generation
    if accumulation < 1 or parts % accumulation:
        problems.append(
            f"gradient_accumulation_steps is {accumulation} and a generation has {parts} micro-batches, so an update "
            f"would straddle two generations. Set it to {parts} for one update a step."
        )
    if problems:
        raise InputError("\n".join(f"Your GRPOConfig: {problem}" for problem in problems))
