"""Stands in on a CPU for the fused kernels that transformers looks for, where its own fallback is slow.

Each has the signature of the function that it replaces in a model's module.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from transformers.activations import ACT2FN

_NORM_EPSILON = 1e-6


@contextmanager
def cpu_kernels(mixer: nn.Module) -> Iterator[None]:
    names = vars(sys.modules[type(mixer).__module__])
    stock = {name: names[name] for name in _KERNELS if name in names}
    try:
        names.update({name: _KERNELS[name] for name in stock})
        yield
    finally:
        names.update(stock)


def convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Tensor:
    """[rows, channels, tokens]. With the channels last in memory, oneDNN's is three times as fast."""
    inputs = hidden_states.to(weight.dtype)[:, :, None].contiguous(memory_format=torch.channels_last)
    outputs = conv2d(inputs, weight[:, None, None], bias, padding=(0, weight.shape[1] - 1), groups=len(weight))
    return _activated(outputs[:, :, 0, : hidden_states.shape[2]], activation).to(hidden_states.dtype)


def convolution_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """One token. It moves `conv_state` on in place."""
    values = conv_state.view(-1)
    values[:-1] = values[1:].clone()
    conv_state[..., -1:] = hidden_states
    products = conv_state * weight
    with torch.autocast("cpu", enabled=False):
        outputs = products @ products.new_ones(weight.shape[1], 1)  # a sum over so few values is slower
    return _activated(outputs if bias is None else outputs + bias[:, None], activation).to(hidden_states.dtype)


@torch.autocast("cpu", enabled=False)
def delta_rule_step(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    """One token of the gated delta rule, in place. It passes over the state three times, and the fallback seven."""
    pair = torch.stack([key[:, 0], query[:, 0]], dim=2).float()
    pair = pair * (pair.square().sum(dim=-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    pair = pair.repeat_interleave(value.shape[2] // key.shape[2], dim=1)
    keys, queries = pair.split(1, dim=2)
    decay = g[:, 0, :, None, None].float().exp()
    recalled, read = (decay * (pair @ initial_state)).split(1, dim=2)
    correction = (value[:, 0, :, None].float() - recalled) * beta[:, 0, :, None, None]
    initial_state.mul_(decay).addcmul_(keys.mT, correction)
    output = (read + (keys * queries).sum(dim=-1, keepdim=True) * correction) * key.shape[3] ** -0.5
    return output.transpose(1, 2).to(query.dtype), initial_state


def _activated(values: Tensor, activation: str | None) -> Tensor:
    return values if activation is None else ACT2FN[activation](values)


_KERNELS = {
    "causal_conv1d_fn": convolution,
    "causal_conv1d_update": convolution_step,
    "torch_recurrent_gated_delta_rule": delta_rule_step,
}
