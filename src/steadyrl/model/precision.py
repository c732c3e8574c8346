"""Chooses the device and the type that a model computes in."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Model, Recipe
from steadyrl.core.shape import overflows_float16


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_device(spec: Model) -> torch.device:
    available = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if spec.device == "auto":
        usable = [kind for kind, count in available.items() if count and (kind, spec.dtype) != ("mps", "float64")]
        return torch.device(usable[0])
    device = torch.device(spec.device)
    if (device.index or 0) >= available[device.type]:
        raise InputError(f"model.device is {spec.device}, but torch finds no such device. Set it to auto or cpu.")
    return device


def choose_dtype(recipe: Recipe, device: torch.device, config: PreTrainedConfig | None = None) -> torch.dtype:
    """Without the model's `config`, `auto` never means float16."""
    name = recipe.model.dtype
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bfloat16" and lacks_bfloat16:
        raise InputError("model.dtype is bfloat16, which this GPU does not have. Set it to auto or float16.")
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if not lacks_bfloat16:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    is_safe = config is not None and not overflows_float16(config.model_type) and recipe.run.trainer != "trl"
    return torch.float16 if is_safe else torch.float32
