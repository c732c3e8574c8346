"""Decoding attention by matrix products, straight from the pages of the KV cache. GPUs take this way.

Each page is attended to on its own, by all rows that hold it, and a row's pages are then merged by their shares of the
softmax. So no key is copied or padded, and a prompt's pages are read once for the whole group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steadyrl.inference.kv_cache import KvCache, Page, PagedState
from steadyrl.model.attention import AttentionOptions, attention_logits
from steadyrl.model.precision import at_least_float32

# A zone holds the pages that up to this many rows read. Its pages are all padded to its largest number of readers.
ZONE_READERS = (float("inf"), 256, 64, 16, 1)
MIN_SPARE_SHARE = 0.03  # even in a full cache, or each new page would need a new graph
_HIDDEN = -1e30  # finite, since a window may hide a whole page


class Padding:
    """Sizes with room to spare, which change seldom, so that one CUDA graph serves many passes."""

    def __init__(self) -> None:
        self._sizes: list[int] = []

    def __call__(self, rows: int, readers: list[int], pages: list[int], max_slots: int) -> list[int]:
        """`pages` counts those of each zone, and then those of the longest row."""
        needed = [rows, *readers, *pages]
        fits = bool(self._sizes) and all(size <= most for size, most in zip(needed, self._sizes, strict=True))
        if not fits or 8 <= 2 * rows <= self._sizes[0]:
            powers_of_two = [1 << max(0, size - 1).bit_length() for size in (max(rows, 4), *readers)]
            spare_share = min(0.5, max(MIN_SPARE_SHARE, max_slots / sum(pages[:-1]) - 1))
            self._sizes = powers_of_two + [size + math.ceil(size * spare_share) for size in pages]
        return self._sizes


def page_tables(cache: KvCache, states: Sequence[PagedState], padding: Padding | None) -> list[list[list[int]]]:
    """Places the pages, and returns a table for the rows followed by one for each zone.

    A zone's table has a line for each slot: the page's number in its sequence, then the rows that read it. Together
    those readers are numbered from 0. The rows' table lists each row's numbers, filled up with -1.
    """
    readers: dict[Page, list[int]] = {}
    for row, state in enumerate(states):
        for number, page in enumerate(state.pages):
            readers.setdefault(page, [number]).append(row)
    zones: list[list[Page]] = [[] for _ in ZONE_READERS]
    for page, line in readers.items():
        zones[sum(len(line) - 1 <= most for most in ZONE_READERS) - 1].append(page)
    widths = [max((len(readers[page]) - 1 for page in pages), default=0) for pages in zones]
    sizes = [*map(len, zones), max((len(state.pages) for state in states), default=0)]
    padded = padding(len(states), widths, sizes, cache.max_slots) if padding else [len(states), *widths, *sizes]
    row_count, *by_zone, most_pages = padded
    widths, slot_counts = by_zone[: len(zones)], by_zone[len(zones) :]
    spans = [range(sum(slot_counts[:zone]), sum(slot_counts[: zone + 1])) for zone in range(len(zones))]
    cache.place(list(zip(spans, zones, strict=True)))

    row_table = [[-1] * most_pages for _ in states]
    zone_tables, first_reader = [], 0
    for slots, pages, width in zip(spans, zones, widths, strict=True):
        table = [[0] * (1 + width) for _ in slots]
        for page in pages:
            number, *rows = table[page.slot - slots.start][: len(readers[page])] = readers[page]
            for reader, row in enumerate(rows, start=first_reader + (page.slot - slots.start) * width):
                row_table[row][number] = reader
        zone_tables.append(table)
        first_reader += len(slots) * width
    return [row_table + row_table[:1] * (row_count - len(states)), *filter(None, zone_tables)]


@dataclass(frozen=True)
class _Indices:
    """What all layers with one number of heads and one window have in common."""

    queries: Tensor  # into [rows * kv heads], in the order of [slots, kv heads, readers]
    masks: list[Tensor | None]  # for each zone
    parts: Tensor  # [rows * heads, pages]: into the outputs of all zones
    fillers: Tensor  # likewise: -inf where the row has no such page
    starts: Tensor  # of each line of `parts`, were it flat


class PagedAttention:
    """For the layers of one pass. It reads no value on the host, so that a CUDA graph can hold it."""

    def __init__(self, tables: Sequence[Tensor], lengths: Tensor) -> None:
        """`lengths` counts each row's tokens before its new one."""
        self._row_table, *self._zones = tables
        self._lengths = lengths
        self._indices: dict[tuple[int, int, int | None], _Indices] = {}

    def __call__(self, query: Tensor, key_pool: Tensor, value_pool: Tensor, options: AttentionOptions) -> Tensor:
        """[1, heads, rows, width] in, and [1, rows, heads, width] out."""
        (_, heads, rows, width), (_, kv_heads, page_tokens, _) = query.shape, value_pool.shape
        kind = heads, kv_heads, options.window_tokens
        if kind not in self._indices:
            self._indices[kind] = self._make_indices(*kind, page_tokens)
        indices = self._indices[kind]
        queries = query.transpose(1, 2).reshape(rows * kv_heads, -1).index_select(0, indices.queries)
        outputs, log_sums, first_slot, first_query = [], [], 0, 0
        for zone, mask in zip(self._zones, indices.masks, strict=True):
            slots, readers = zone.shape[0], zone.shape[1] - 1
            pages, count = slice(first_slot, first_slot + slots), slots * kv_heads * readers
            own_queries = queries[first_query : first_query + count].view(slots, kv_heads, -1, width)
            logits = attention_logits(own_queries, key_pool[pages].mT, options)
            if mask is not None:
                logits += mask
            outputs.append(at_least_float32(logits.softmax(dim=-1).to(query.dtype) @ value_pool[pages]).flatten(0, 2))
            log_sums.append(logits.logsumexp(dim=-1).flatten())
            first_slot, first_query = pages.stop, first_query + count

        logits = torch.cat(log_sums).take(indices.parts).add_(indices.fillers)
        shares = logits.softmax(dim=-1)
        if options.sinks is not None:
            shares *= (logits.logsumexp(dim=-1) - options.sinks.repeat(rows)).sigmoid()[:, None]
        # A weighted sum of each line's outputs, with no copy of them.
        merged, *_ = torch.embedding_bag(
            torch.cat(outputs), indices.parts.view(-1), indices.starts, per_sample_weights=shares.view(-1)
        )
        return merged.view(1, rows, heads, -1).to(query.dtype)

    def _make_indices(self, heads: int, kv_heads: int, window_tokens: int | None, page_tokens: int) -> _Indices:
        device = self._lengths.device
        queries, outputs, first_output = [], [], 0
        masks: list[Tensor | None] = []
        for zone in self._zones:
            numbers, readers = zone[:, :1, None], zone[:, 1:]
            queries.append((readers[:, None] * kv_heads + torch.arange(kv_heads, device=device)[:, None]).flatten())
            shape = (len(zone), kv_heads, readers.shape[1], heads // kv_heads)
            places = torch.arange(first_output, first_output + readers.numel() * heads, device=device)
            outputs.append(places.view(shape).transpose(1, 2).reshape(-1, heads))
            first_output += len(places)
            if window_tokens is None and readers.shape[1] > 1:  # a page with several readers is full
                masks.append(None)
                continue
            ages = self._lengths[readers][:, :, None] - numbers * page_tokens - torch.arange(page_tokens, device=device)
            hidden = ages < 0 if window_tokens is None else (ages < 0) | (ages >= window_tokens)
            masks.append(torch.where(hidden, _HIDDEN, 0).repeat_interleave(heads // kv_heads, dim=1)[:, None])
        parts = torch.cat(outputs)[self._row_table].transpose(1, 2).flatten(0, 1).contiguous()
        fillers = torch.where(self._row_table < 0, -torch.inf, 0).repeat_interleave(heads, dim=0)
        starts = torch.arange(0, parts.numel(), parts.shape[1], device=device)
        return _Indices(torch.cat(queries), masks, parts, fillers, starts)
