"""The estimate as one of `check`'s figures, and a warning with what would fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadyrl.audit.explain import MEMORY, Explanation, Worked
from steadyrl.audit.frameworks.own import recipe_of
from steadyrl.audit.frameworks.sheet import DEVICES, ROWS, Figure
from steadyrl.audit.memory.estimate import Assumptions, estimate
from steadyrl.audit.memory.model_config import find_config, read_config
from steadyrl.core.container import memory_bytes
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Lora, Recipe
from steadyrl.core.shape import Shape, Weights, text_part

ASSUMED_GPU_GB = 80
ASSUMED_PROMPT_TOKENS = 512
ASSUMED_IMAGE_TOKENS = 1024
CHARACTERS_PER_TOKEN, TEMPLATE_TOKENS = 4, 30
TRIED_DEVICES = (2, 4, 8, 16, 32, 64, 128, 256)
MAX_BYTES = 10**15
USABLE_SHARE = 0.9  # of a device, for advice to count as fitting


@dataclass(frozen=True)
class Hardware:
    device_memory_gb: float | None = None
    model_config: Path | None = None


def with_memory(worked: Worked, given: Hardware) -> Explanation:
    explanation, sheet = worked.explanation, worked.sheet
    if not explanation.ok or (recipe := recipe_of(sheet)) is None or recipe.run.trainer == "trl":
        return explanation
    recipe = recipe.changed(
        run={"devices": sheet.value(DEVICES) or recipe.run.devices},
        batch={"prompts_per_step": min(recipe.batch.prompts_per_step, sheet.value(ROWS) or 10**9)},
    )
    try:
        if (path := given.model_config or find_config(recipe.model, sheet.config.folders)) is None:
            raise InputError("the model is not on this machine; give its config.json with --model-config")
        config = read_config(path)
    except InputError as error:
        if given.model_config:
            raise
        return replace(explanation, figures=(*explanation.figures, Figure(MEMORY, None, str(error), ())))
    kind, device_bytes, device = _device(recipe, given)
    prompt_tokens, source = _prompt_tokens(recipe, worked, config)
    assumed = Assumptions(Shape.read(text_part(config).get), Weights.count(config), kind, device_bytes, prompt_tokens)
    if sum((parts := estimate(recipe, assumed)).values()) > MAX_BYTES:
        return replace(explanation, figures=(*explanation.figures, Figure(MEMORY, None, "over a petabyte", ())))
    arithmetic = " + ".join(f"{size / 1e9:.1f} {name}" for name, size in parts.items())
    basis = f"an estimate for {device} and prompts of {prompt_tokens:,} tokens ({source})"
    figure = Figure(MEMORY, gb := round(sum(parts.values()) / 1e9, 1), f"{arithmetic}; {basis}", ())
    findings = list(explanation.findings)
    if gb * 1e9 > device_bytes:
        message = f"Each device needs about {gb:g} GB, which does not fit {device}."
        place = sheet.input("model.name").origin
        warning = Finding("memory", "warning", message, _advice(recipe, assumed), place.file, place.line)
        findings.insert(0, warning)
    return replace(explanation, figures=(*explanation.figures, figure), findings=tuple(findings))


def _device(recipe: Recipe, given: Hardware) -> tuple[str, int, str]:
    """Under `auto`, a recipe that looks made for a GPU is judged for one, wherever it is checked."""
    # MPS uses the host's memory, and float32.
    signs = (given.device_memory_gb, recipe.model.dtype == "bfloat16", recipe.vllm, Path("/dev/nvidiactl").exists())
    on_cpu = recipe.model.device in ("cpu", "mps") or (recipe.model.device == "auto" and not any(signs))
    kind, noun = ("cpu", "CPU process") if on_cpu else ("accelerator", "GPU")
    if given.device_memory_gb:
        gb, source = given.device_memory_gb, ""
    elif on_cpu:
        gb, source = memory_bytes() / 1e9 / recipe.run.devices, " (here)"
    else:
        gb, source = ASSUMED_GPU_GB, " (assumed)"
    return kind, int(gb * 1e9), f"a {noun} with {gb:.3g} GB{source}"


def _prompt_tokens(recipe: Recipe, worked: Worked, config: dict[str, Any]) -> tuple[int, str]:
    if recipe.data.max_prompt_tokens:
        return recipe.data.max_prompt_tokens, "data.max_prompt_tokens"
    characters = worked.counted.longest_prompt_characters if worked.counted and not recipe.env else 0
    added = len(recipe.data.system_prompt or "") + len(recipe.data.template or "")
    tokens = TEMPLATE_TOKENS + (characters + added) // CHARACTERS_PER_TOKEN if characters else ASSUMED_PROMPT_TOKENS
    if isinstance(vision := config.get("vision_config"), dict):
        sides = (vision.get("patch_size", 14), vision.get("spatial_merge_size") or config.get("scale_factor", 2))
        pixels = recipe.model.vision and recipe.model.vision.max_pixels
        is_known = pixels and all(type(side) is int and side > 0 for side in sides)
        tokens += pixels // (sides[0] * sides[1]) ** 2 if pixels and is_known else ASSUMED_IMAGE_TOKENS
    return tokens, "from the data's longest" if characters else "assumed; set data.max_prompt_tokens"


def _advice(recipe: Recipe, assumed: Assumptions) -> str:
    """The fewest changes that leave learning as it is, and the fewest with an adapter if that takes fewer devices."""
    same = _first_that_fits(recipe, assumed)
    ways = [f"Set {same[0]}, for about {same[1]:.3g} GB and the same result."] if same else []
    if not recipe.model.uses_adapter and (same is None or "run.devices" in same[0]):
        adapted = _first_that_fits(recipe.changed(model={"lora": Lora()}), assumed)
        if adapted:
            keys = f"model.lora=true {adapted[0]}".strip()
            ways.append(f"{'Or t' if ways else 'T'}rain an adapter, in about {adapted[1]:.3g} GB: {keys}.")
    return " ".join(ways) or "Lower sampling.max_new_tokens or data.max_prompt_tokens, or sample through vllm."


def _first_that_fits(recipe: Recipe, assumed: Assumptions) -> tuple[str, float] | None:
    for memory, devices in _savings(recipe, assumed):
        size = sum(estimate(recipe.changed(memory=memory, run={"devices": devices}), assumed).values())
        if size <= USABLE_SHARE * assumed.device_bytes:
            keys = [
                f"memory.{key}={str(new).lower()}" for key, new in memory.items() if new != getattr(recipe.memory, key)
            ]
            return " ".join(keys + [f"run.devices={devices}"] * (devices != recipe.run.devices)), size / 1e9
    return None


def _savings(recipe: Recipe, assumed: Assumptions) -> Iterator[tuple[dict[str, Any], int]]:
    """Cheapest first. More processes on one host share its memory, so only GPUs are added."""
    automatic = {"update_micro_batch": "auto", "sampling_batch": "auto", "kv_cache_tokens": "auto"}
    devices = recipe.run.devices
    sharded = [count for count in (devices, *TRIED_DEVICES) if count >= max(2, devices)]
    for count, shard in [
        (devices, {}),
        *((n, {"shard": True}) for n in sharded if assumed.kind != "cpu" or n == devices),
    ]:
        for memory in ({}, automatic, automatic | {"gradient_checkpointing": True}):
            yield memory | shard, count
