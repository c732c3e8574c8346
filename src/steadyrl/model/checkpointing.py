"""Gradient checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Memory


def checkpoint_layers(model: nn.Module, memory: Memory) -> None:
    """transformers checkpoints only in training mode, which would bring dropout back."""
    if not memory.recomputes_activations:
        return
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        key = "offload_activations" if memory.offload_activations else "gradient_checkpointing"
        raise InputError(f"memory.{key} is true, but this model does not support it. Turn it off.")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward, memory.offload_activations)


def _checkpointed(forward: Callable[..., Any], offloads: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if not args and "hidden_states" in kwargs:  # only a positional argument can be offloaded
        args = (kwargs.pop("hidden_states"),)
    with torch.autograd.graph.save_on_cpu(pin_memory=args[0].is_cuda) if offloads else nullcontext():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
