"""TRL's settings in a recipe."""

import math

from steadyrl.audit.conversion.draft import Draft
from steadyrl.audit.frameworks.trl import GROUP, loss_type
from steadyrl.core.algorithm import TRL_LOSS_TYPES
from steadyrl.core.recipe import names_a_reward_model

_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
_SCALINGS = {True: "group", False: "none", "group": "group", "batch": "batch", "none": "none"}


def fill(draft: Draft) -> None:
    _model_and_data(draft)
    _rewards(draft)
    _algorithm(draft)
    draft.sizes(GROUP, "num_iterations")
    draft.copy({"max_completion_length": "sampling.max_new_tokens", "seed": "run.seed"}, draft.number)
    draft.copy({name: f"sampling.{name}" for name in ("temperature", "top_p", "top_k", "min_p")}, draft.number)
    draft.copy({"learning_rate": "optimizer.lr", "weight_decay": "optimizer.weight_decay"}, draft.number)
    draft.copy({"adam_epsilon": "optimizer.eps", "max_grad_norm": "optimizer.max_grad_norm"}, draft.number)
    draft.put({"optimizer.betas": [draft.number("adam_beta1"), draft.number("adam_beta2")]})
    draft.choose("lr_scheduler_type", {name: {"optimizer.schedule": ours} for name, ours in _SCHEDULES.items()})
    if (updates := draft.number("max_steps") or 0) > 0:
        draft.put({"run.steps": math.ceil(updates / (draft.figure("updates_per_step") or 1))})
        draft.take("num_train_epochs")
    else:
        draft.copy({"num_train_epochs": "run.epochs"}, draft.number)
    if draft.sheet.value("lr_scheduler_type") != "constant":  # which takes no warm-up
        draft.warm_up("warmup_steps", counts_updates=True)
        draft.warm_up_share("warmup_ratio")
    checkpointing = [draft.flag(f"{kind}_checkpointing") for kind in ("gradient", "activation")]
    draft.put({"memory.gradient_checkpointing": any(checkpointing)})


def _model_and_data(draft: Draft) -> None:
    draft.copy({"model_name_or_path": "model.name"}, draft.path)
    draft.copy({"model_revision": "model.revision", "trust_remote_code": "model.trust_remote_code"})
    if draft.flag("bf16"):
        draft.put({"model.dtype": "bfloat16"})
    elif draft.flag("fp16"):
        draft.put({"model.dtype": "float16"})
    is_nf4 = draft.sheet.value("bnb_4bit_quant_type") in (None, "nf4")
    if is_nf4 and draft.flag("use_peft") and draft.flag("load_in_4bit"):
        draft.put({"model.quantization": "nf4"})
    if draft.sheet.value("optim") in ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"):
        draft.take("optim")
        draft.put({"optimizer.name": "adamw-8bit"})
    if draft.flag("use_peft"):
        draft.copy({"lora_r": "model.lora.rank", "lora_alpha": "model.lora.alpha"}, draft.number)
        draft.copy({"lora_target_modules": "model.lora.targets"})
        if draft.sheet.value("lora_target_modules") is None:
            draft.to_do.append(
                "peft picks a few attention layers to adapt, and the recipe all: see model.lora.targets."
            )
    if name := draft.path("dataset_name"):
        split = draft.take("dataset_train_split")
        draft.put(
            {"data.train": name if "." in name.rpartition("/")[2][-9:] and split == "train" else f"{name}@{split}"}
        )
    draft.copy({"dataset_config": "data.subset", "dataset_prompt_column": "data.prompt_column"})
    draft.copy({"system_prompt": "data.system_prompt", "chat_template": "data.chat_template"})
    draft.copy({"chat_template_kwargs": "data.chat_template_args", "shuffle_dataset": "data.shuffle"})
    if draft.sheet.value("dataset_prompt_column") is None:
        draft.to_do.append(
            "If prompts are text and not messages, TRL applies no chat template: set data.chat to false."
        )


def _rewards(draft: Draft) -> None:
    given, weights = draft.sheet.value("reward_funcs"), draft.take("reward_weights")
    functions = given if isinstance(given, list) else [given] * (given is not None)
    if draft.take("reward_model_name_or_path"):  # TRL's script puts it first
        functions = [draft.sheet.value("reward_model_name_or_path"), *functions]
    weights = weights if isinstance(weights, list) and len(weights) == len(functions) else [1.0] * len(functions)
    rewards = []
    for function, weight in zip(functions, weights, strict=True):
        if isinstance(function, str) and names_a_reward_model(function):
            rewards.append({"function": draft.located(function), "weight": weight})
            continue
        if isinstance(function, str) and ":" not in function and "." in function:
            function = ":".join(function.rsplit(".", 1))
        if isinstance(function, str) and ":" in function:
            module, _, name = function.rpartition(":")
            beside = draft.located(file := f"{module.replace('.', '/')}.py:{name}")
            rewards.append({"function": draft.located(function) if beside == file else beside, "weight": weight})
        else:
            why = getattr(function, "why", f"{function} is a name that only the training script knows")
            draft.to_do.append(f"Add a reward of weight {weight} as file.py:function: {why}.")
    draft.used.add("reward_funcs")
    draft.put({"rewards": [one["function"] if one["weight"] == 1 else one for one in rewards] or None})


def _algorithm(draft: Draft) -> None:
    name, pairs = loss_type(draft.sheet), {name: pair for pair, name in TRL_LOSS_TYPES.items()}
    clipping, averaging = pairs.get(name or "", ("hard", "token"))
    draft.put({"algorithm.clipping": clipping, "algorithm.averaging": averaging})
    draft.take("loss_type")
    if name not in pairs:
        draft.leave("loss_type", f"{name} has no equal here, and the recipe averages over all tokens, as dapo does")
    draft.clip_range()
    if clipping == "hard":
        draft.copy({"delta": "algorithm.dual_clip"}, draft.number)
    if clipping == "soft":
        draft.copy({f"sapo_temperature_{side[:3]}": f"algorithm.soft_tau_{side}" for side in ("positive", "negative")})
    draft.choose("scale_rewards", {name: {"algorithm.scaling": ours} for name, ours in _SCALINGS.items()})
    gdpo = {"algorithm.aggregation": "normalize-then-sum", "algorithm.scaling": "batch"}
    draft.choose("multi_objective_aggregation", {"sum_then_normalize": {}, "normalize_then_sum": gdpo})
    draft.copy(
        {"importance_sampling_level": "algorithm.ratio", "mask_truncated_completions": "algorithm.mask_truncated"}
    )
    draft.copy({"beta": "algorithm.kl_coef", "entropy_coef": "algorithm.entropy_coef"}, draft.number)
    draft.put({"algorithm.kl_times_ratio": draft.flag("use_bias_correction_kl") and bool(draft.number("beta"))})
