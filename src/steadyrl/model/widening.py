"""Runs a 16-bit model in float32 without the memory for that, by widening one layer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from steadyrl.model.quantization import is_four_bit, prepare_layers


@contextmanager
def widened(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For forward passes only. `dtype` is what the model computes in otherwise."""
    narrow: dict[nn.Parameter, Tensor] = {}

    def widen(part: nn.Module, *_: Any) -> None:
        for weight in filterfalse(is_four_bit, part.parameters()):
            narrow.setdefault(weight, weight.data)
            weight.data = weight.data.float()

    def restore(*_: Any) -> None:
        while narrow:
            weight, values = narrow.popitem()
            weight.data = values

    with ExitStack() as undo:
        undo.callback(prepare_layers, model, dtype)
        undo.callback(restore)
        prepare_layers(model, torch.float32)
        for part in _parts(model):
            undo.enter_context(part.register_forward_pre_hook(widen))
            undo.enter_context(part.register_forward_hook(restore))
        yield


def _parts(module: nn.Module) -> list[nn.Module]:
    """Whole layers, since a mixer reads its convolution's weight without calling it."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    if list(module.parameters(recurse=False)) or hasattr(module, "base_layer"):
        return [module]
    return [part for child in module.children() for part in _parts(child)]
