"""Hands a stock transformers model's attention over to a Layout, which knows which tokens may see which."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from steadyrl.model.precision import at_least_float32
from steadyrl.model.recurrent import Mixer
from steadyrl.model.routing import Routing

NAME = "steadyrl"


@dataclass(frozen=True)
class AttentionOptions:
    """How one layer attends."""

    scale: float
    window_tokens: int | None  # the query's own token included
    soft_cap: float | None
    sinks: Tensor | None  # [heads]: a logit that takes part in the softmax and has no value


class Layout(Protocol):
    @property
    def routing(self) -> Routing | None: ...

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """[batch, heads, tokens, width] in, and [batch, tokens, heads, width] out."""

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """[1, tokens, width] in and out."""


def attention_logits(query: Tensor, key: Tensor, options: AttentionOptions) -> Tensor:
    """Scaled and capped, in float32 or better: some models' logits are too large for 16 bits."""
    with torch.autocast(query.device.type, enabled=False):
        if query.is_cuda and query.itemsize == 2 and not torch.is_grad_enabled() and _has_wide_output(query):
            logits = torch.bmm(query.flatten(0, -3), key.flatten(0, -3).mT, out_dtype=torch.float32)
            logits = logits.unflatten(0, query.shape[:-2])
        else:
            logits = at_least_float32(query) @ at_least_float32(key).mT
    return scaled_logits(logits, options)


def _has_wide_output(query: Tensor) -> bool:
    """Before Ampere, a product of bfloat16 cannot be given in float32."""
    return query.dtype == torch.float16 or torch.cuda.get_device_capability(query.device) >= (8, 0)


def scaled_logits(logits: Tensor, options: AttentionOptions) -> Tensor:
    if options.soft_cap is None:
        return logits * options.scale
    return torch.tanh(logits * (options.scale / options.soft_cap)) * options.soft_cap


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    if "layout" not in given:
        raise ValueError("it does not pass arguments on to its attention")
    if attention_mask is not None:
        raise ValueError("it builds its own attention mask")
    if "sliding_window" not in given and _slides(module):
        raise ValueError("its sliding window is known only to its mask")
    scale = query.shape[-1] ** -0.5 if given.get("scaling") is None else given["scaling"]
    options = AttentionOptions(scale, given.get("sliding_window") or None, given.get("softcap"), given.get("s_aux"))
    layout: Layout = given["layout"]
    # Under autocast, rotary embeddings leave queries and keys in float32.
    return layout.attend(module, query.to(value.dtype), key.to(value.dtype), value, options), None


def _slides(module: nn.Module) -> bool:
    settings = vars(module.config) if hasattr(module, "config") else {}
    kinds = settings.get("layer_types") or ["sliding_attention"]
    return bool(settings.get("sliding_window")) and "sliding_attention" in kinds


AttentionInterface.register(NAME, _attention)
