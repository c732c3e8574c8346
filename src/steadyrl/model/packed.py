"""Attention over one packed row of prompts and completions, in which each completion sees its prompt and itself."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from steadyrl.core.episodes import TokenIds
from steadyrl.core.pictures import Picture
from steadyrl.model.attention import KeysAndValues, Rules, attention_logits


@dataclass(frozen=True, eq=False)
class Segment:
    ids: TokenIds
    images: tuple[Picture, ...] = ()
    first_position: int = 0
    after: "Segment | KeysAndValues | None" = None  # what it continues: a segment of this pass, or an earlier pass's


class PackedLayout:
    """Attends segment by segment, so the cost is linear in the number of completions.

    The segments in `record` keep in `recorded` the keys and values of all that they saw, for later passes.
    """

    def __init__(self, segments: Sequence[Segment], record: Iterable[Segment] = ()) -> None:
        self.segments = segments
        self.recorded: dict[Segment, KeysAndValues] = {segment: {} for segment in record}
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        # One split, not a slice each: the backward pass of every slice would fill a tensor of the full size.
        lengths = [len(segment.ids) for segment in self.segments]
        queries, keys, values = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
        continued = {segment.after for segment in self.segments if isinstance(segment.after, Segment)}
        seen: dict[Segment, tuple[Tensor, Tensor]] = {}
        outputs = []
        for segment, q, k, v in zip(self.segments, queries, keys, values, strict=True):
            if (after := segment.after) is not None:
                before = seen[after] if isinstance(after, Segment) else after[layer]
                k, v = torch.cat([before[0].to(k.dtype), k], dim=2), torch.cat([before[1].to(v.dtype), v], dim=2)
            if segment in continued:
                seen[segment] = k, v
            if segment in self.recorded:
                self.recorded[segment].setdefault(layer, (k, v))  # gradient checkpointing comes by twice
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
