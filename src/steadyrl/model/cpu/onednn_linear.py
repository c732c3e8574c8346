"""Runs a model's float32 linear layers through oneDNN, which on x86 is faster than torch's own matrix product."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

MIN_WEIGHT_VALUES = 2**16  # below this the call costs more than the product
MAX_TEMPORARY_VALUES = 2**22  # a larger weight's gradient is added to in place, by torch's own product
PACKED_FOR_ROWS = 16  # oneDNN lays a weight out for some number of rows, and the result serves any
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # called in this order, on one input


def available() -> bool:
    """Measured only on x86; elsewhere oneDNN may fall back on a reference kernel."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


@contextmanager
def for_learning(model: PreTrainedModel, compute_dtype: torch.dtype) -> Iterator[None]:
    """Gradients are added to in place, with no temporary of a large weight's size."""
    layers, embedding = linear_layers(model, compute_dtype), model.get_input_embeddings()
    with unpacked(model, compute_dtype), ExitStack() as undone:
        if layers and torch.is_grad_enabled() and type(embedding) is nn.Embedding and not embedding.sparse:
            if embedding.weight.requires_grad and embedding.weight.grad is None:
                embedding.weight.grad = torch.zeros_like(embedding.weight)  # dense, for the sparse ones to be added to
            embedding.sparse = True
            undone.callback(setattr, embedding, "sparse", False)
        yield


def unpacked(model: nn.Module, compute_dtype: torch.dtype) -> AbstractContextManager[None]:
    return replaced_forwards({layer: partial(_general, layer) for layer in linear_layers(model, compute_dtype)})


def packed(model: nn.Module, compute_dtype: torch.dtype, batch_invariant: bool) -> AbstractContextManager[None]:
    """A product of few rows would repack the whole weight each time, so it is packed once. It must not change.

    A packed weight also adds in one order for any number of rows above one, so
    `batch_invariant` packs even the smallest.
    """
    layers = set(linear_layers(model, compute_dtype, any_size=batch_invariant))
    families: list[list[Any]] = [
        [getattr(parent, name, None) for name in names]
        for parent in (model.modules() if layers else ())
        for names in _SIBLINGS
    ]
    forwards: dict[nn.Linear, Callable[[Tensor], Tensor]] = {
        layer: _Packed([layer], batch_invariant).first for layer in layers
    }
    for first, *others in filter(layers.issuperset, families):
        joined = _Packed([first, *others], batch_invariant)
        forwards |= {first: joined.first} | {layer: partial(joined.later, layer) for layer in others}
    return replaced_forwards(forwards)


def linear_layers(model: nn.Module, compute_dtype: torch.dtype, any_size: bool = False) -> list[Any]:
    return [
        layer
        for layer in (model.modules() if compute_dtype == torch.float32 and available() else ())
        if type(layer) is nn.Linear and layer.weight.is_cpu and (any_size or layer.weight.numel() >= MIN_WEIGHT_VALUES)
    ]


@contextmanager
def replaced_forwards(forwards: Mapping[Any, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    before = {layer: vars(layer)["forward"] for layer in forwards if "forward" in vars(layer)}
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)
        for layer, forward in before.items():
            vars(layer)["forward"] = forward


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch.nn.functional.linear, with no gradient."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return outputs


def _general(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if not inputs.numel():
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs: Tensor = _Linear.apply(inputs, layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.parameter = weight
        return product(inputs, weight, bias).detach()  # not a view, which a caller could not change in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (of_inputs, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        if of_weight:
            _add_to_gradient(ctx.parameter, rows.T, inputs.reshape(len(rows), -1))
        return product(gradient, weight.T) if of_inputs else None, None, rows.sum(dim=0) if of_bias else None


def _add_to_gradient(weight: Tensor, left: Tensor, right: Tensor) -> None:
    if weight.grad is None:  # only now, in the room that later layers' activations have left
        weight.grad = left @ right if weight.numel() > MAX_TEMPORARY_VALUES else product(left, right.T)
    elif weight.numel() > MAX_TEMPORARY_VALUES:
        weight.grad.addmm_(left, right)
    else:
        weight.grad.add_(product(left, right.T))


class _Packed:
    """Layers that read one input, as one product. The first computes it, and the others collect their parts."""

    def __init__(self, layers: list[nn.Linear], batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant
        self._layers, self._widths = layers, [layer.out_features for layer in layers]
        self._packed: tuple[Tensor, Tensor | None] | None = None
        self._inputs: Tensor | None = None
        self._parts: dict[nn.Linear, Tensor] = {}

    def first(self, inputs: Tensor) -> Tensor:
        first, *others = self._layers
        if not inputs.numel():
            return _general(first, inputs)
        self._packed = self._packed or self._pack()
        if self._batch_invariant and inputs.numel() == inputs.shape[-1]:  # one row alone would take another kernel
            outputs = product(torch.cat([inputs, inputs]), *self._packed)[:1]
        else:
            outputs = product(inputs, *self._packed)
        if others:
            outputs, *parts = outputs.split_with_sizes(self._widths, dim=-1)
            self._inputs, self._parts = inputs, dict(zip(others, parts, strict=True))
        return outputs

    def later(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        part = self._parts.pop(layer, None)
        return part if part is not None and inputs is self._inputs else _general(layer, inputs)

    def _pack(self) -> tuple[Tensor, Tensor | None]:
        layers = self._layers
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        biases: list[Tensor] = [
            torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
        ]
        has_bias = any(layer.bias is not None for layer in layers)
        reordered = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS)
        return reordered, torch.cat(biases) if has_bias else None
