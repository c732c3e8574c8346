"""Runs a hybrid model's recurrent layers from a given state, with the model's own code.

A mixer is the part of a layer that stands in for attention: a Gated DeltaNet, a Mamba2 block or a short convolution.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from steadyrl.model.cpu.recurrent_kernels import cpu_kernels
from steadyrl.model.precision import at_least_float32

# The convolution's latest inputs, [rows, channels, kernel], and then any recurrent matrices, [rows, ...].
RecurrentState = tuple[Tensor, ...]

# One token that follows a state takes the decoding kernels, which write in place and may have no backward pass.
MIN_LEARNED_TOKENS = 2


def mixers_in(model: nn.Module) -> list[nn.Module]:
    def convolves(part: nn.Module) -> bool:
        return any(isinstance(getattr(child, "original_module", child), nn.Conv1d) for child in part.children())

    in_use = (part for name, part in model.named_modules() if "original_module" not in name)  # peft runs its copy
    return [part for part in in_use if convolves(part) and _cache_argument(part.__class__.forward)]


@dataclass(frozen=True)
class Mixer:
    module: Any
    stock_forward: Callable[..., Tensor]

    def __call__(self, hidden: Tensor, state: RecurrentState) -> tuple[Tensor, RecurrentState]:
        """`hidden` is [rows, tokens, width], and `state` is empty at the start. A single token may overwrite it."""
        layer = _AssigningLayer(state)
        cache = Cache(layers=[layer] * (self.module.layer_idx + 1))
        with cpu_kernels(self.module) if hidden.is_cpu else nullcontext():
            output = self.stock_forward(hidden, **{_cache_argument(self.module.__class__.forward): cache})
        return output, layer.state


def stacked(states: Sequence[RecurrentState]) -> RecurrentState:
    return tuple(torch.cat(parts) for parts in zip(*states, strict=True))


@functools.cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    """Its name differs between families and between versions of transformers."""
    arguments = inspect.signature(forward).parameters
    return next((name for name in ("cache", "cache_params", "past_key_values") if name in arguments), "")


class _AssigningLayer(LinearAttentionLayer):
    """The stock cache overwrites its tensors, and with them what the backward pass needs."""

    def __init__(self, state: RecurrentState) -> None:
        super().__init__()
        self.has_previous_state[0] = bool(state)
        self.conv_states[0], self.recurrent_states[0] = (*state, None, None)[:2]

    @property
    def state(self) -> RecurrentState:
        return tuple(part for part in (self.conv_states[0], self.recurrent_states[0]) if part is not None)

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        if state_idx or conv_kernel_size is None:
            raise ValueError("its layers keep a kind of state that steadyrl does not know")
        before = self.conv_states[0]
        inputs = conv_states if before is None else torch.cat([before.to(conv_states.dtype), conv_states], dim=-1)
        self.conv_states[0] = pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))  # a negative size cuts
        return inputs

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        state = self.recurrent_states[0] = at_least_float32(recurrent_states)
        return state
