"""Spares the backward pass's memory those activations that one elementwise operation can make again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

Unpack = Callable[[], Tensor]


def without_cheap_activations() -> AbstractContextManager[None]:
    """In a gated MLP and an RMS norm these are half of all that is kept, and the values come out the same."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())


def _pack(tensor: Tensor) -> Unpack:
    """The node that made a tensor runs after all that used it, so it still holds its own inputs by then."""
    node: Any = tensor.grad_fn if tensor._version == 0 else None
    match type(node).__name__:
        case "SiluBackward0":
            return lambda: torch.nn.functional.silu(node._saved_self.detach())
        case "MulBackward0" if all(source for source, _ in node.next_functions):  # else it holds only one
            return lambda: node._saved_self.detach() * node._saved_other.detach()
    kept, version = tensor.detach(), tensor._version

    def unchanged() -> Tensor:
        if kept._version != version:  # autograd's own check is off under these hooks
            raise RuntimeError("The model changed in place a tensor that its gradient needs.")
        return kept

    return unchanged
