"""Stands in on a CPU for the fused kernels that transformers looks for, where its own fallback is slow.

Each has the signature of the function that it replaces in a model's module.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from transformers.activations import ACT2FN

_NORM_EPSILON = 1e-6
_CHUNK_TOKENS = 64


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
    return _activated(outputs, activation)[:, :, 0, : hidden_states.shape[2]].to(hidden_states.dtype)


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


def delta_rule_step(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    """One token of the gated delta rule, in place. It passes over the state three times, and the fallback seven."""
    pair = _unit_pairs(key[:, 0], query[:, 0], value.shape[2], heads_at=1)
    keys, queries = pair.split(1, dim=2)
    decay = g[:, 0, :, None, None].float().exp()
    recalled, read = (decay * (pair @ initial_state)).split(1, dim=2)
    correction = (value[:, 0, :, None].float() - recalled) * beta[:, 0, :, None, None]
    initial_state.mul_(decay).addcmul_(keys.mT, correction)
    output = (read + (keys * queries).sum(dim=-1, keepdim=True) * correction) * key.shape[3] ** -0.5
    return output.transpose(1, 2).to(query.dtype), initial_state


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None, **_: Any
) -> tuple[Tensor, Tensor]:
    """The gated delta rule by chunks (Yang et al., arXiv 2412.06464), with one small triangular solve for each."""
    tokens, heads = value.shape[1:3]
    chunks = math.ceil(tokens / _CHUNK_TOKENS)
    size = math.ceil(tokens / chunks)

    def chunked(tensor: Tensor) -> Tensor:
        """To [chunks, rows, heads, size, ...]. A token of zeros leaves the state as it is."""
        padded = pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, chunks * size - tokens))
        return torch.unflatten(padded, 1, (chunks, size)).movedim((1, 3), (0, 2)).float()

    pairs = _unit_pairs(chunked(key), chunked(query), heads, heads_at=2)  # [..., 2, size, width]
    decays = chunked(g).cumsum(dim=-1)
    is_later = torch.ones(size, size, dtype=torch.bool).triu(1)
    between = (decays[..., :, None] - decays[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    keys, pairs = pairs[:, :, :, 0], pairs.flatten(3, 4)
    overlaps, attention = ((pairs @ keys.mT).unflatten(3, (2, size)) * between[:, :, :, None]).unbind(3)
    rates = chunked(beta)
    writes = torch.linalg.solve_triangular(
        overlaps * rates[..., None], rates.diag_embed(), upper=False, unitriangular=True
    )

    state, outputs = initial_state, []
    for pair, values, write, attend, decay in zip(
        pairs, chunked(value), writes, attention, decays[..., None], strict=True
    ):
        read: Tensor | float = 0.0
        if state is not None:
            recalled, read = ((pair @ state).unflatten(2, (2, size)) * decay.exp()[:, :, None]).unbind(2)
            values = values - recalled
        corrections = write @ values
        outputs.append((attend @ corrections + read).transpose(1, 2))
        written = pair[:, :, :size].mT @ (corrections * (decay[:, :, -1:] - decay).exp())
        state = written if state is None else written.addcmul(state, decay[:, :, -1:].exp())
    assert state is not None
    return (torch.cat(outputs, dim=1)[:, :tokens] * key.shape[3] ** -0.5).to(query.dtype), state


def _unit_pairs(key: Tensor, query: Tensor, value_heads: int, heads_at: int) -> Tensor:
    """Keys and queries side by side, of length 1, and repeated for the value heads that share them."""
    pairs = torch.stack([key, query], dim=heads_at + 1).float()
    pairs = pairs * (pairs.square().sum(dim=-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    repeats = value_heads // pairs.shape[heads_at]
    return pairs if repeats == 1 else pairs.repeat_interleave(repeats, dim=heads_at)


def _activated(values: Tensor, activation: str | None) -> Tensor:
    return values if activation is None else ACT2FN[activation](values)


_KERNELS = {
    "causal_conv1d_fn": convolution,
    "causal_conv1d_update": convolution_step,
    "torch_chunk_gated_delta_rule": torch.autocast("cpu", enabled=False)(delta_rule),  # both work in float32
    "torch_recurrent_gated_delta_rule": torch.autocast("cpu", enabled=False)(delta_rule_step),
}
