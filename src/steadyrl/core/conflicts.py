"""The features of a recipe that cannot be combined."""

from collections.abc import Mapping
from typing import Any

from steadyrl.core.recipe import Model, Recipe


def unusable_quantization(model: Model, saved: Mapping[str, Any]) -> tuple[str, str] | None:
    """What is wrong with a checkpoint that has this `quantization_config`, and the fix."""
    if not saved.get("load_in_4bit"):
        method = "8-bit bitsandbytes" if saved.get("load_in_8bit") else saved.get("quant_method", "unknown")
        return (
            f"{model.name} holds quantised weights ({getattr(method, 'value', method)}), and only bitsandbytes' 4 bits "
            "can be trained here.",
            "Use the original model, with model.quantization: nf4 if it must be small.",
        )
    kind = saved.get("bnb_4bit_quant_type", "fp4")
    if model.quantization not in (None, kind):
        return f"model.quantization is {model.quantization}, but {model.name} is saved in {kind}.", "Remove it."
    return None


def conflicts(recipe: Recipe, is_saved_quantized: bool = False, trains: bool = True) -> list[tuple[str, str, str]]:
    """Each is a key, what is wrong, and the fix."""
    model, memory = recipe.model, recipe.memory
    used = {
        "model.quantization": (model.quantization or is_saved_quantized, "The model is quantised"),
        "optimizer.name": (recipe.optimizer.name == "adamw-8bit", "optimizer.name is adamw-8bit"),
        "model.dtype": (model.dtype == "float16", "model.dtype is float16"),
        "algorithm.routing_replay": (recipe.algorithm.routing_replay, "algorithm.routing_replay is true"),
        "teacher": (recipe.teacher, "There is a teacher"),
        "warm_start": (recipe.warm_start, "There is a warm start"),
        "algorithm.kl_in_reward": (recipe.algorithm.kl_in_reward, "algorithm.kl_in_reward is true"),
    }
    quantization, eight_bit, _, replay, teacher, *_ = used
    is_served, load_it = recipe.teacher and recipe.teacher.server, "Remove that, or let steadyrl load the teacher."
    on_trl, is_float64 = recipe.run.trainer == "trl", model.dtype == "float64"
    trains_base = trains and not model.uses_adapter
    rules = [
        (quantization, trains_base, "such weights cannot be trained", "Set model.lora or model.adapter."),
        (quantization, recipe.vllm, "vLLM would sample from other weights", "Remove one of the two."),
        (quantization, memory.shard, "memory.shard cannot split such weights", "Turn memory.shard off."),
        (quantization, is_float64, "bitsandbytes has no float64", "Set model.dtype: auto."),
        (eight_bit, memory.shard, "memory.shard cannot split its state", "Turn memory.shard off, or use adamw."),
        (eight_bit, is_float64, "bitsandbytes has no float64", "Set model.dtype: auto."),
        (replay, recipe.vllm, "only the local engine records its routing", "Remove one of the two."),
        (replay, not memory.share_prefix, "only the fast path records routing", "Set memory.share_prefix: true."),
        (teacher, is_served and recipe.sampling.temperature != 1, "vLLM cannot score at sampling.temperature", load_it),
        (teacher, is_served and recipe.sampling.constraint, "vLLM cannot score under sampling.constraint", load_it),
        *((key, on_trl, "only steadyrl's own trainer has that", "Train without TRL, or change it.") for key in used),
    ]
    return [(key, f"{used[key][1]}, but {why}.", fix) for key, applies, why, fix in rules if applies and used[key][0]]
