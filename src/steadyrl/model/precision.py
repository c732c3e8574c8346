"""Chooses the device and the type that a model computes in."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Model, Recipe
from steadyrl.core.shape import overflows_float16

_OLD_DRIVER = "There is a GPU, but torch cannot start CUDA, most likely since the driver is too old for this build."
_OLD_DRIVER_FIX = "Update the driver, or install torch for the CUDA version that nvidia-smi shows."


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_device(spec: Model) -> torch.device:
    gpus = 0 if _cannot_start_cuda() else torch.cuda.device_count()
    available = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if spec.device == "auto":
        usable = [kind for kind, count in available.items() if count and (kind, spec.dtype) != ("mps", "float64")]
        return torch.device(usable[0])
    device = torch.device(spec.device)
    if device.type == "cuda" and _cannot_start_cuda():
        raise InputError(f"model.device is {spec.device}. {_OLD_DRIVER} {_OLD_DRIVER_FIX}")
    if (device.index or 0) >= available[device.type]:
        raise InputError(f"model.device is {spec.device}, but torch finds no such device. Set it to auto or cpu.")
    return device


def doubts_about_device(spec: Model) -> list[Finding]:
    if spec.device != "auto" or not _cannot_start_cuda():
        return []
    return [Finding("gpu-unusable", "warning", f"{_OLD_DRIVER} The run is on the CPU.", _OLD_DRIVER_FIX)]


def _cannot_start_cuda() -> bool:
    """GPUs are counted without starting CUDA, so they are found even if this build of torch cannot use them."""
    return torch.cuda.device_count() > 0 and not torch.cuda.is_available()


def prepare_device(device: torch.device) -> None:
    """On an H100 torch prefers cuDNN's attention, which builds a plan for every new length."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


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
