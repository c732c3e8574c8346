"""Runs decoding rows and chunks of prompts as one packed row of tokens, on the paged KV cache."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from steadyrl.core.images import ImageRef
from steadyrl.inference.cuda_graphs import CudaGraphs, Forward
from steadyrl.inference.gathered_attention import GatheredAttention
from steadyrl.inference.kv_cache import KvCache, PagedState
from steadyrl.inference.model_runner import Chunk
from steadyrl.inference.paged_attention import Padding, PagedAttention, page_tables
from steadyrl.model.attention import AttentionOptions
from steadyrl.model.network import Network, joined_positions, select_rows
from steadyrl.model.packed_attention import CausalAttention


@dataclass(frozen=True)
class _Prefill:
    chunk: Chunk
    tokens: int  # with those before them
    slots: Tensor  # of its pages


class PagedRunner:
    shares_prefixes = True

    def __init__(self, network: Network, page_tokens: int, max_tokens: int, graphs: CudaGraphs) -> None:
        self._network, self._graphs = network, graphs
        self._gathers = (network.device.type, network.compute_dtype) == ("cpu", torch.float32) and not graphs.enabled
        self._cache = KvCache(page_tokens, max_tokens, network.device)
        self._padding = Padding()
        self._captured: dict[object, Forward] = {}  # only the latest is kept
        self.page_tokens = page_tokens
        self.image_id = network.tower.reader.image_id if network.tower else None

    @property
    def held_tokens(self) -> int:
        return self._cache.held_tokens

    def run(self, decodes: Sequence[Chunk], prefills: Sequence[Chunk]) -> tuple[list[PagedState], Tensor]:
        network, cache, device = self._network, self._cache, self._network.device
        states, positions = self._extend(decodes, prefills)
        replays = self._graphs.enabled and bool(cache.pools) and not prefills
        tables = self._place(states[: len(decodes)], replays)

        tokens, last_places = [], []
        for chunk, state in zip([*decodes, *prefills], states, strict=True):
            for index, token in enumerate(chunk.ids, start=state.tokens - len(chunk.ids)):
                tokens.append((token, index, state.pages[index // self.page_tokens].slot))
            last_places.append(len(tokens) - 1)
        fillers = len(tables[0]) - len(decodes)  # these rows repeat the first, down to where they write
        tokens += tokens[:1] * fillers
        if fillers:
            positions = torch.cat([positions, positions[:1].expand(fillers)])
        inputs = [positions.to(device), *(torch.tensor(one, device=device) for one in (tokens, *filter(None, tables)))]

        segments = [
            _Prefill(chunk, state.tokens, torch.tensor([page.slot for page in state.pages], device=device))
            for chunk, state in zip(prefills, states[len(decodes) :], strict=True)
        ]
        images = [image for chunk in prefills for image in chunk.images]
        forward: Forward = partial(_forward, network, cache, self._gathers, segments, images)
        if replays:
            shapes = (cache.slots, *(tensor.shape for tensor in inputs))
            if shapes not in self._captured:
                self._captured = {shapes: self._graphs.capture(forward, inputs)}
            forward = self._captured[shapes]
        return states, select_rows(forward(inputs), last_places)

    def _place(self, states: Sequence[PagedState], replays: bool) -> list[list[list[int]]]:
        """Gives new pages their slots, and returns the tables by which the decoding rows find theirs."""
        if not self._gathers:
            return page_tables(self._cache, states, self._padding if replays else None)
        self._cache.place([])
        most_pages = max((len(state.pages) for state in states), default=0)
        return [[[page.slot for page in state.pages] + [0] * (most_pages - len(state.pages)) for state in states]]

    def _extend(self, decodes: Sequence[Chunk], prefills: Sequence[Chunk]) -> tuple[list[PagedState], Tensor]:
        """The chunks' new states, and the positions of all their tokens."""
        states = [self._cache.extend(chunk.state, 1, chunk.state.next_position + 1) for chunk in decodes]
        positions = [torch.tensor([[chunk.state.next_position for chunk in decodes]], dtype=torch.long)]
        for chunk in prefills:
            before = chunk.state or PagedState()
            positions.append(self._network.positions(chunk.ids, chunk.images) + before.next_position)
            states.append(self._cache.extend(before, len(chunk.ids), int(positions[-1].max()) + 1))
        return states, joined_positions(positions)


def _forward(
    network: Network,
    cache: KvCache,
    gathers: bool,
    prefills: Sequence[_Prefill],
    images: Sequence[ImageRef],
    inputs: Sequence[Tensor],
) -> Tensor:
    positions, tokens, *tables = inputs
    ids, indices, slots = tokens.T.contiguous()
    decoding: GatheredAttention | PagedAttention | None = None
    if tables:
        decoding = GatheredAttention(tables[0], indices) if gathers else PagedAttention(tables, indices)
    causal = CausalAttention(network.two_way_image_id)
    layout = _PagedLayout(cache, slots, indices % cache.page_tokens, decoding, prefills, causal)
    # Inference mode makes small operations cheaper. Autocast would no longer keep its casts in it, though, and the
    # learner could not use the image features that are kept.
    is_cheaper = ids.is_cpu and network.compute_dtype != torch.bfloat16 and not images
    with torch.inference_mode() if is_cheaper else nullcontext():
        return network.run_packed(ids, images, positions, layout)


@dataclass(frozen=True)
class _PagedLayout:
    """The decoding rows' tokens come first, and then each prefill's."""

    cache: KvCache
    slots: Tensor
    offsets: Tensor
    decoding: GatheredAttention | PagedAttention | None
    prefills: Sequence[_Prefill]
    causal: CausalAttention

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.cache.write(layer, key, value, self.slots, self.offsets)
        if self.decoding and not self.prefills:
            return self.decoding(query, *self.cache.pools[layer], options)
        start = query.shape[2] - sum(len(prefill.chunk.ids) for prefill in self.prefills)
        outputs = [self.decoding(query[:, :, :start], *self.cache.pools[layer], options)] if self.decoding else []
        for prefill in self.prefills:
            ids, queries = prefill.chunk.ids, query[:, :, start : start + len(prefill.chunk.ids)]
            keys, values = self.cache.read(layer, prefill.slots, prefill.tokens)
            outputs.append(
                self.causal(queries, keys, values, options, ids if prefill.chunk.images else ()).transpose(1, 2)
            )
            start += len(ids)
        return torch.cat(outputs, dim=1)
