"""Attention over one packed row of prompts and completions, in which each completion sees its prompt and itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from steadyrl.core.episodes import TokenIds
from steadyrl.core.pictures import Picture
from steadyrl.model.attention import KeysAndValues, Rules, attention_logits


@dataclass(frozen=True)
class Segment:
    ids: TokenIds
    images: tuple[Picture, ...] = ()
    first_position: int = 0
    prompt_segment: int | None = None  # the segment of this pass that it continues


class PackedLayout:
    """Attends segment by segment, so the cost is linear in the number of completions.

    With `earlier`, every segment continues a prompt that an earlier pass computed. With `record`, this pass keeps its
    keys and values in `recorded` for later ones.
    """

    def __init__(self, segments: Sequence[Segment], earlier: KeysAndValues | None = None, record: bool = False) -> None:
        self.segments = segments
        self.recorded: KeysAndValues = {}
        self._earlier, self._record = earlier, record
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        if self._record:
            self.recorded.setdefault(layer, (key, value))  # gradient checkpointing comes by twice
        # One split, not a slice each: the backward pass of every slice would fill a tensor of the full size.
        lengths = [len(segment.ids) for segment in self.segments]
        queries, keys, values = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
        outputs = []
        for segment, q, k, v in zip(self.segments, queries, keys, values, strict=True):
            prompt = self._earlier[layer] if self._earlier else None
            if segment.prompt_segment is not None:
                prompt = keys[segment.prompt_segment], values[segment.prompt_segment]
            if prompt is not None:
                k, v = torch.cat([prompt[0].to(k.dtype), k], dim=2), torch.cat([prompt[1].to(v.dtype), v], dim=2)
            outputs.append(self._causal(q, k, v, rules).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        """The queries are the last tokens of the keys' sequence."""
        queries, keys = query.shape[2], key.shape[2]
        window = rules.window_tokens if rules.window_tokens and rules.window_tokens < keys else None
        explicit = rules.soft_cap is not None or rules.sinks is not None
        flash = query.is_cuda and query.dtype == torch.bfloat16 and window is None
        repeats = query.shape[1] // key.shape[1]
        if repeats > 1 and (explicit or not (query.is_cpu or flash)):  # the other kernels lack grouped heads
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        if explicit:
            return _explicit(query, key, value, self._mask(query, keys, window), rules)
        square = queries == keys and window is None
        mask: Tensor | None
        if square:
            mask = None
        elif query.is_cuda and window is None:
            mask = causal_lower_right(queries, keys)
        else:
            mask = self._mask(query, keys, window)
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=square, scale=rules.scale, enable_gqa=query.shape[1] != key.shape[1]
        )

    def _mask(self, query: Tensor, keys: int, window: int | None) -> Tensor:
        """Additive, and shared by all layers, since the backward pass keeps it."""
        queries = query.shape[2]
        if (queries, keys, window) not in self._masks:
            allowed = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
            if window is not None:
                allowed = allowed.triu(keys - queries - window + 1)
            self._masks[queries, keys, window] = query.new_zeros(queries, keys).masked_fill(~allowed, -torch.inf)
        return self._masks[queries, keys, window]


def _explicit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rules: Rules) -> Tensor:
    """Fused kernels know neither soft caps nor sinks."""
    logits = attention_logits(query, key, rules) + mask
    if rules.sinks is not None:
        logits = torch.cat([logits, rules.sinks.view(1, -1, 1, 1).expand(1, -1, query.shape[2], 1)], dim=-1)
    return logits.softmax(dim=-1)[..., : key.shape[2]].to(value.dtype) @ value
