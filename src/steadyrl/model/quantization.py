"""A frozen base in 4 bits, through bitsandbytes. Sampler and learner both run it with the adapter unmerged."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, Conv1D, PreTrainedConfig

from steadyrl.core.conflicts import unusable_quantization
from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Model


def require_bitsandbytes(cause: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError(f"{cause} needs bitsandbytes. Run `pip install 'steadyrl[bitsandbytes]'`.")


def is_quantized(spec: Model, config: PreTrainedConfig, is_loaded: bool) -> bool:
    """Whether the base will be in 4 bits, as the recipe asks or as it was saved. Refuses all other kinds."""
    saved: Any = getattr(config, "quantization_config", None)
    saved = saved.to_dict() if hasattr(saved, "to_dict") else saved
    if not saved:
        if spec.quantization and is_loaded:
            raise InputError(
                "model.quantization is nf4, but the model is already loaded without it. Load it with a "
                "BitsAndBytesConfig, or give its name."
            )
        if spec.quantization:
            require_bitsandbytes("model.quantization")
        return spec.quantization is not None
    problem = unusable_quantization(spec, saved)
    if problem:
        raise InputError(" ".join(problem))
    require_bitsandbytes(f"{spec.name} is quantised, and so")
    return True


def loading_arguments(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Each weight is quantised as it reaches the device, so the whole model never has to fit there."""
    arguments: dict[str, Any] = {"device_map": {"": device}}
    if not getattr(config, "quantization_config", None):
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        arguments["quantization_config"] = nf4
    return arguments


def cast_unpacked_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """transformers leaves those of a quantised checkpoint in the type that they were saved in."""
    kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, weight in model.named_parameters():
        if weight.itemsize == 2 or not any(part in name for part in kept):
            weight.data = weight.data if is_four_bit(weight) else weight.data.to(dtype)


def prepare_layers(model: nn.Module, dtype: torch.dtype) -> None:
    for layer in filter(is_four_bit_layer, model.modules()):
        settings: Any = layer
        settings.compute_dtype, settings.compute_type_is_set = dtype, True  # a checkpoint may name bfloat16
        # Or sampling would repack the weight for a kernel that has no backward pass, and its gradient would be lost.
        settings.support_avx512bf16_for_cpu = False
        if getattr(settings.weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # undoes that packing, in a model that has generated before it was passed in
        settings.weight.quant_state.dtype = dtype  # what its weights are expanded to


def is_four_bit(weight: object) -> bool:
    return getattr(weight, "quant_state", None) is not None


def is_four_bit_layer(layer: nn.Module) -> bool:
    return is_four_bit(layer._parameters.get("weight"))


def weight_count(weight: Any) -> int:
    return int(weight.quant_state.shape.numel() if is_four_bit(weight) else weight.numel())


def twin_of(weight: Any, memo: dict[int, Any]) -> nn.Parameter:
    """The same packed values with scales of their own, since moving a weight moves those in place."""
    twin = copy.copy(weight)
    twin.quant_state, twin.module = copy.deepcopy(weight.quant_state, memo), None
    return twin  # type: ignore[no-any-return]


def expanded(layer: Any, dtype: torch.dtype) -> nn.Linear:
    """A plain layer with the very weights that the 4-bit one computes with."""
    from bitsandbytes.functional import dequantize_4bit

    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    plain.weight, plain.bias = nn.Parameter(weight.view(plain.weight.shape).to(dtype), False), layer.bias
    vars(plain)["source_cls"] = getattr(layer, "source_cls", None)
    return plain


def expand_all(model: Any, dtype: torch.dtype) -> None:
    for name in [name for name, part in model.named_modules() if is_four_bit_layer(part)]:
        model.set_submodule(name, expanded(model.get_submodule(name), dtype))
    for name, part in list(model.named_modules()):
        if getattr(part, "source_cls", None) is Conv1D:  # GPT-2's, which holds its weight transposed
            with torch.device("meta"):
                original = Conv1D(part.out_features, part.in_features)
            original.weight, original.bias = nn.Parameter(part.weight.T.contiguous(), False), part.bias
            model.set_submodule(name, original)
    if getattr(model, "hf_quantizer", None):
        model.hf_quantizer.remove_quantization_config(model)
        model.is_loaded_in_4bit = False
