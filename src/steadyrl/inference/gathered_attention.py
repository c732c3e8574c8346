"""Decoding attention for a CPU in float32, where matrix products as small as one page's are slow.

Both products are weighted sums of lines of the KV cache, which `embedding_bag` makes in place. Each sum is added up on
its own, so a row rounds alike in any batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from steadyrl.model.attention import AttentionOptions, scaled_logits

_VECTOR_VALUES = 16  # a softmax over whole vectors adds in one order, however much padding follows


@dataclass(frozen=True)
class _Bags:
    lines: Tensor
    starts: Tensor

    @classmethod
    def of(cls, lines: Tensor) -> "_Bags":
        """One for each place in all but the last dimension."""
        return cls(lines.flatten(), torch.arange(0, lines.numel(), lines.shape[-1]))

    def weighted_sums(self, pool: Tensor, weights: Tensor) -> Tensor:
        table = pool.view(-1, pool.shape[-1])
        return torch.embedding_bag(table, self.lines, self.starts, per_sample_weights=weights.reshape(-1))[0]


class GatheredAttention:
    """For the layers of one pass."""

    def __init__(self, slots: Tensor, lengths: Tensor) -> None:
        """`slots` is [rows, pages], and `lengths` counts each row's tokens before its new one."""
        self._slots, self._lengths = slots, lengths[: len(slots)]
        self._tokens = (int(self._lengths.max()) // _VECTOR_VALUES + 1) * _VECTOR_VALUES
        self._prepared: dict[object, tuple[_Bags, _Bags, Tensor]] = {}

    def __call__(self, query: Tensor, key_pool: Tensor, value_pool: Tensor, options: AttentionOptions) -> Tensor:
        """[1, heads, rows, width] in, and [1, rows, heads, width] out."""
        _, heads, rows, _ = query.shape
        kind = heads, key_pool.shape, options.window_tokens
        if kind not in self._prepared:
            self._prepared[kind] = self._prepare(*kind)
        keys, values, mask = self._prepared[kind]
        queries = query.permute(2, 1, 0, 3)
        products = keys.weighted_sums(key_pool, queries.expand(-1, -1, len(keys.starts) // (rows * heads), -1))
        logits = scaled_logits(products.view(rows, heads, -1)[..., : self._tokens], options).add_(mask)
        shares = logits.softmax(dim=-1)
        if options.sinks is not None:
            shares *= (logits.logsumexp(dim=-1) - options.sinks).sigmoid()[..., None]
        return values.weighted_sums(value_pool, shares).view(1, rows, heads, -1)

    def _prepare(self, heads: int, key_shape: torch.Size, window_tokens: int | None) -> tuple[_Bags, _Bags, Tensor]:
        _, kv_heads, width, page_tokens = key_shape
        slots = pad(self._slots, (0, max(0, -(-self._tokens // page_tokens) - self._slots.shape[1])))
        # [rows, heads, pages, 1]: which page of which key-value head each query head reads
        blocks = (slots[:, None] * kv_heads + torch.arange(heads)[:, None] // (heads // kv_heads))[..., None]
        value_lines = (blocks * page_tokens + torch.arange(page_tokens)).flatten(2)[..., : self._tokens]
        ages = self._lengths[:, None, None] - torch.arange(self._tokens)
        hidden = ages < 0 if window_tokens is None else (ages < 0) | (ages >= window_tokens)
        return _Bags.of(blocks * width + torch.arange(width)), _Bags.of(value_lines), torch.where(hidden, -torch.inf, 0)
