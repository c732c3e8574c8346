"""Loads a recipe's model: on its device, in its precision, with its adapter."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Model, Recipe
from steadyrl.core.seeds import derive_seed
from steadyrl.model.cpu.host_memory import release_freed_memory
from steadyrl.model.info import ModelInfo, auto_class, hub_arguments, loading
from steadyrl.model.network import Network
from steadyrl.model.tower import Tower, tower_weights

if TYPE_CHECKING:
    from peft import PeftModel


def choose_device(spec: Model) -> torch.device:
    available = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if spec.device == "auto":
        usable = [kind for kind, count in available.items() if count and (kind, spec.dtype) != ("mps", "float64")]
        return torch.device(usable[0])
    device = torch.device(spec.device)
    if (device.index or 0) >= available[device.type]:
        raise InputError(f"model.device is {spec.device}, but torch finds no such device. Set it to auto or cpu.")
    return device


def choose_dtype(spec: Model, device: torch.device) -> torch.dtype:
    if spec.dtype == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    dtype: torch.dtype = getattr(torch, spec.dtype)
    return dtype


def load_network(recipe: Recipe, info: ModelInfo) -> tuple[Network, "PeftModel | None"]:
    spec = recipe.model
    device = choose_device(spec)
    compute_dtype = choose_dtype(spec, device)
    # Whatever is trained stays in float32: bfloat16 would round small updates away. A frozen base need not.
    master_dtype = torch.promote_types(compute_dtype, torch.float32)
    text = info.config.get_text_config()
    options: dict[str, Any] = {"attn_implementation": "eager"} if getattr(text, "attn_logit_softcapping", None) else {}
    with loading(f"the weights of {spec.name} on {device}"):
        loaded: Any = auto_class(info.images is not None).from_pretrained(
            spec.name,
            dtype=compute_dtype if spec.uses_adapter else master_dtype,
            output_loading_info=True,
            **options,
            **hub_arguments(spec),
        )
        model, report = loaded
        missing = sorted(report["missing_keys"])
        if missing:
            raise InputError(f"{spec.name} lacks {len(missing)} weights, such as {missing[0]}. Use a whole checkpoint.")
        freezes_tower = info.images is not None and not (spec.vision and spec.vision.train)
        adapter = _attach_adapter(model, recipe, freezes_tower) if spec.uses_adapter else None
        for weight in tower_weights(model) if freezes_tower else ():
            weight.requires_grad_(False)
        for weight in model.parameters():
            # The copy also ends any reliance on the model's file, which transformers maps into memory.
            dtype = master_dtype if weight.requires_grad else weight.dtype
            weight.data = weight.data.to(device, dtype, copy=True)
        model.to(device)
    release_freed_memory()  # transformers read the first copy in threads
    model.eval()  # for good: dropout would make the learner's log-probs differ from the sampler's
    if recipe.memory.gradient_checkpointing:
        checkpoint_layers(model)
    return Network(model, compute_dtype, Tower(model, info.images) if info.images else None), adapter


def _attach_adapter(model: PreTrainedModel, recipe: Recipe, freezes_tower: bool) -> "PeftModel":
    """Adapters are set into the model's own modules, so the paths run them without knowing."""
    import peft

    lora = recipe.model.lora
    if lora is not None:
        targets = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
        if freezes_tower:
            frozen = set(map(id, tower_weights(model)))
            modules = model.named_modules()
            config.exclude_modules = [name for name, part in modules if id(getattr(part, "weight", None)) in frozen]
        with loading("a new adapter (model.lora.targets)"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(recipe.run.seed, "adapter"))
            return peft.PeftModelForCausalLM(model, config)
    source = str(recipe.model.adapter)
    with loading(f"the adapter {source} (model.adapter)"):
        adapter = peft.PeftModel.from_pretrained(model, source, is_trainable=True, torch_device="cpu")
    if adapter.active_peft_config.is_prompt_learning:
        raise InputError(f"model.adapter is {source}, which tunes a prompt. Give a LoRA adapter.")
    return adapter


def checkpoint_layers(model: PreTrainedModel) -> None:
    """transformers checkpoints only in training mode, which would bring dropout back."""

    def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError("memory.gradient_checkpointing is true, but this model does not support it. Turn it off.")
    for layer in layers:
        layer.forward = functools.partial(checkpointed, layer.forward)
