"""The fast path: a prompt is computed once, however many completions follow it and however they are batched."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.pictures import Picture
from steadyrl.model.attention import KeysAndValues, Layout, at_least_float32
from steadyrl.model.chains import Chain, link
from steadyrl.model.graphs import Graphs, Step
from steadyrl.model.network import Network, joined_positions
from steadyrl.model.packed import PackedLayout, Segment
from steadyrl.model.path import Pass
from steadyrl.model.shared_cache import SharedCache

PREFILL_TOKENS_PER_PASS = 8192


class SharedPath:
    shares_prefix = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self._graphs = Graphs(network.device)

    def on(self, network: Network) -> "SharedPath":
        return SharedPath(network)

    def passes(self, turns: Sequence[Turn], turns_per_pass: int) -> Iterator[Pass]:
        bundles: dict[Prompt, list[Chain]] = {}
        for chain in link(turns):
            bundles.setdefault(chain.prompt, []).append(chain)
        pack: list[list[Chain]] = []
        packed_chains = 0
        for bundle in bundles.values():
            if len(bundle) > turns_per_pass:
                yield from self._split_bundle(bundle, turns_per_pass)
                continue
            if packed_chains + len(bundle) > turns_per_pass:
                yield self._whole_bundles(pack)
                pack, packed_chains = [], 0
            pack.append(bundle)
            packed_chains += len(bundle)
        if pack:
            yield self._whole_bundles(pack)

    def _whole_bundles(self, bundles: list[list[Chain]]) -> Pass:
        segments: list[Segment] = []
        wanted: list[int] = []
        end = 0
        for bundle in bundles:
            prompt, prompt_segment = bundle[0].prompt, len(segments)
            segments.append(Segment(prompt.ids, prompt.images))
            end = prompt_end = end + len(prompt.ids)
            first_position = self._network.next_position(prompt)
            for chain in bundle:
                wanted += [prompt_end - 1 if at < 0 else end + at for at in chain.sources]
                end += len(chain.tail)
                if chain.tail:
                    segments.append(Segment(chain.tail, chain.tail_images, first_position, prompt_segment))
        hidden = _run_packed(self._network, PackedLayout(segments))
        return Pass([at for bundle in bundles for chain in bundle for at in chain.turns], _rows(hidden, wanted))

    def _split_bundle(self, bundle: list[Chain], chains_per_pass: int) -> Iterator[Pass]:
        """Run the prompt alone, collect each pass's gradient at its keys and values, and send the sum back once."""
        prompt = bundle[0].prompt
        first_position = self._network.next_position(prompt)
        layout = PackedLayout([Segment(prompt.ids, prompt.images)], record=True)
        last = _run_packed(self._network, layout)[-1:]
        cuts: list[tuple[Tensor, Tensor]] = []

        def cut(tensor: Tensor) -> Tensor:
            cuts.append((tensor, at_least_float32(tensor.detach()).requires_grad_(tensor.requires_grad)))
            return cuts[-1][1]

        earlier = {layer: (cut(key), cut(value)) for layer, (key, value) in layout.recorded.items()}
        last_cut = cut(last)
        parts = math.ceil(len(bundle) / chains_per_pass)
        for part in (bundle[offset::parts] for offset in range(parts)):
            hidden = last_cut.to(last.dtype)
            if segments := [Segment(chain.tail, chain.tail_images, first_position) for chain in part if chain.tail]:
                hidden = torch.cat([hidden, _run_packed(self._network, PackedLayout(segments, earlier))])
            starts = accumulate((len(chain.tail) for chain in part), initial=1)
            wanted = [
                0 if at < 0 else start + at for chain, start in zip(part, starts, strict=False) for at in chain.sources
            ]
            yield Pass([at for chain in part for at in chain.turns], _rows(hidden, wanted))
        if reached := [(tensor, leaf.grad.to(tensor.dtype)) for tensor, leaf in cuts if leaf.grad is not None]:
            torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])

    def decoder(self, prompts: Sequence[Prompt], owners: Sequence[int]) -> "SharedDecoder":
        return SharedDecoder(self._network, self._graphs, prompts, owners)


class SharedDecoder:
    def __init__(self, network: Network, graphs: Graphs, prompts: Sequence[Prompt], owners: Sequence[int]) -> None:
        self._network, self._graphs = network, graphs
        self._captured: dict[tuple[int, int], Step] = {}  # by shape; only the latest is kept
        lengths = [len(prompt.ids) for prompt in prompts]
        longest = max(lengths)
        cache: KeysAndValues = {}
        last_states = []
        prompts_per_pass = max(1, PREFILL_TOKENS_PER_PASS // longest)
        for first in range(0, len(prompts), prompts_per_pass):
            part = slice(first, first + prompts_per_pass)
            layout = PackedLayout([Segment(prompt.ids, prompt.images) for prompt in prompts[part]], record=True)
            last_states.append(_rows(_run_packed(network, layout), [end - 1 for end in accumulate(lengths[part])]))
            slots = [
                (row, at) for row, size in enumerate(lengths[part], first) for at in range(longest - size, longest)
            ]
            rows, columns = torch.tensor(slots, device=network.device).unbind(1)
            for layer, pair in layout.recorded.items():
                if layer not in cache:
                    key, value = (new.new_zeros(len(prompts), new.shape[1], longest, new.shape[3]) for new in pair)
                    cache[layer] = key, value
                for padded, packed in zip(cache[layer], pair, strict=True):
                    padded[rows, :, columns] = packed[0].transpose(0, 1)
        self._cache = SharedCache(cache, lengths, [network.next_position(prompt) for prompt in prompts], owners)
        self.hidden = _rows(torch.cat(last_states), owners)

    def keep(self, rows: Sequence[int]) -> None:
        self._cache.keep(rows)
        self._captured = {}

    def advance(self, tokens: Tensor) -> None:
        shape = self._cache.make_room(steady_shapes=self._graphs.enabled)
        if shape not in self._captured:
            self._captured = {shape: self._graphs.capture(partial(_decode, self._network, self._cache), tokens)}
        self.hidden = self._captured[shape](tokens)


def _decode(network: Network, cache: SharedCache, tokens: Tensor) -> Tensor:
    return _run(network, tokens[:, None], (), cache.begin_pass(), cache)[:, 0]


def _rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """index_select, whose backward pass on a CPU adds in a fixed order, unlike that of plain indexing."""
    return tensor.index_select(0, torch.tensor(rows, device=tensor.device))


def _run_packed(network: Network, layout: PackedLayout) -> Tensor:
    segments = layout.segments
    ids = torch.tensor([[token for segment in segments for token in segment.ids]], device=network.device)
    positions = joined_positions([network.positions(one.ids, one.images) + one.first_position for one in segments])
    images = [image for segment in segments for image in segment.images]
    return _run(network, ids, images, positions.unsqueeze(-2).to(network.device), layout)[0]


def _run(network: Network, ids: Tensor, images: Sequence[Picture], positions: Tensor, layout: Layout) -> Tensor:
    hidden: Tensor = network.run_layers(ids, images, position_ids=positions, use_cache=False, layout=layout)[0]
    return hidden
