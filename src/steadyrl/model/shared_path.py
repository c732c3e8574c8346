"""The fast path: a prompt is computed once, however many completions follow it and however they are batched."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.shape import PREFILL_TOKENS_PER_PASS
from steadyrl.model.attention import KeysAndValues, at_least_float32
from steadyrl.model.chains import Chain, link
from steadyrl.model.graphs import Graphs, Step
from steadyrl.model.network import Network
from steadyrl.model.packing import Computed, Packing
from steadyrl.model.path import Pass
from steadyrl.model.shared_cache import SharedCache
from steadyrl.model.tape import Tape


class SharedPath:
    shares_prefix = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self._graphs = Graphs(network.device)
        self._last: _Prefilled | None = None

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
        row = Packing(self._network)
        prompts = row.add_prompts([bundle[0].prompt for bundle in bundles], {})
        wanted = [at for bundle, prompt in zip(bundles, prompts, strict=True) for at in row.add_tails(bundle, prompt)]
        states, _ = row.run(is_last=True)
        return Pass([at for bundle in bundles for chain in bundle for at in chain.turns], _rows(states, wanted))

    def _split_bundle(self, bundle: list[Chain], chains_per_pass: int) -> Iterator[Pass]:
        """Run the prompt alone, collect each pass's gradient at its keys and values, and send the sum back once."""
        row = Packing(self._network)
        (prompt,) = row.add_prompts([bundle[0].prompt], {})
        states, recorded = row.run(record=[prompt])
        cuts: list[tuple[Tensor, Tensor]] = []

        def cut(tensor: Tensor) -> Tensor:
            cuts.append((tensor, at_least_float32(tensor.detach()).requires_grad_(tensor.requires_grad)))
            return cuts[-1][1]

        earlier = {layer: (cut(key), cut(value)) for layer, (key, value) in recorded[prompt].items()}
        last = cut(states[-1:])

        def run(chains: list[Chain]) -> Pass:
            tails = Packing(self._network)
            wanted = [at + 1 for at in tails.add_tails(chains, earlier)]
            hidden = torch.cat([last.to(states.dtype), *([tails.run()[0]] if tails else [])])
            return Pass([at for chain in chains for at in chain.turns], _rows(hidden, wanted))

        parts = math.ceil(len(bundle) / chains_per_pass)
        yield from (run(bundle[offset::parts]) for offset in range(parts))
        self._network.replay.use_up(bundle[0].prompt)
        if reached := [(tensor, leaf.grad.to(tensor.dtype)) for tensor, leaf in cuts if leaf.grad is not None]:
            torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])

    def decoder(
        self, prompts: Sequence[Prompt], owners: Sequence[int], extended: Mapping[Prompt, Prompt] | None = None
    ) -> "SharedDecoder":
        beginnings = self._last.beginnings(extended) if self._last and extended else {}
        self.forget()
        # The learner runs a transcript as one sequence, which no one batch has seen.
        tape = self._network.replay.new_tape([prompts[owner] for owner in owners] if extended is None else [])
        cache, hidden = _prefill(self._network, prompts, beginnings, tape)
        if extended is not None:
            self._last = _Prefilled({prompt: at for at, prompt in enumerate(prompts)}, dict(cache))
        lengths = [len(prompt.ids) for prompt in prompts]
        shared = SharedCache(cache, lengths, [self._network.next_position(prompt) for prompt in prompts], owners)
        return SharedDecoder(self._network, self._graphs, shared, _rows(hidden, owners), tape)

    def forget(self) -> None:
        self._last = None


def _prefill(
    network: Network, prompts: Sequence[Prompt], beginnings: Mapping[Prompt, Computed], tape: Tape | None
) -> tuple[KeysAndValues, Tensor]:
    """Keys and values padded on the left, and each prompt's last state."""
    longest = max(len(prompt.ids) for prompt in prompts)
    prompts_per_pass = max(1, PREFILL_TOKENS_PER_PASS // longest)
    cache: KeysAndValues = {}
    last_states = []
    for first in range(0, len(prompts), prompts_per_pass):
        row = Packing(network)
        segments = row.add_prompts(part := prompts[first : first + prompts_per_pass], beginnings)
        if tape:
            tape.prefill(len(row), dict(zip(part, map(row.places, segments), strict=True)))
        states, recorded = row.run(record=segments)
        last_states.append(_rows(states, list(map(row.last_place, segments))))
        for at, segment in enumerate(segments, first):
            for layer, pair in recorded.pop(segment).items():
                if layer not in cache:
                    key, value = (new.new_zeros(len(prompts), new.shape[1], longest, new.shape[3]) for new in pair)
                    cache[layer] = key, value
                for padded, new in zip(cache[layer], pair, strict=True):
                    padded[at, :, -new.shape[2] :] = new[0]
    return cache, torch.cat(last_states)


@dataclass(frozen=True)
class _Prefilled:
    rows: dict[Prompt, int]
    cache: KeysAndValues

    def beginnings(self, extended: Mapping[Prompt, Prompt]) -> dict[Prompt, Computed]:
        return {new: Computed(old, self._unpadded(old)) for new, old in extended.items() if old in self.rows}

    def _unpadded(self, prompt: Prompt) -> KeysAndValues:
        own = (slice(self.rows[prompt], self.rows[prompt] + 1), slice(None), slice(-len(prompt.ids), None))
        return {layer: (key[own], value[own]) for layer, (key, value) in self.cache.items()}


class SharedDecoder:
    def __init__(
        self, network: Network, graphs: Graphs, cache: SharedCache, hidden: Tensor, tape: Tape | None = None
    ) -> None:
        self._tape = tape
        self._network, self._graphs, self._cache, self.hidden = network, graphs, cache, hidden
        self._captured: dict[tuple[int, int], Step] = {}  # by shape; only the latest is kept

    def keep(self, rows: Sequence[int]) -> None:
        self._cache.keep(rows)
        self._captured = {}
        if self._tape:
            self._tape.keep(rows)

    def advance(self, tokens: Tensor) -> None:
        if self._tape:
            self._tape.advance(tokens)
        shape = self._cache.make_room(steady_shapes=self._graphs.enabled)
        if shape not in self._captured:
            self._captured = {shape: self._graphs.capture(partial(_decode, self._network, self._cache), tokens)}
        self.hidden = self._captured[shape](tokens)


def _decode(network: Network, cache: SharedCache, tokens: Tensor) -> Tensor:
    # Inference mode makes small operations cheaper, but autocast would no longer keep its casts.
    with torch.inference_mode() if tokens.is_cpu and network.compute_dtype != torch.bfloat16 else nullcontext():
        return network.run_laid_out(tokens[:, None], (), cache.begin_pass(), cache)[:, 0]


def _rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """index_select, whose backward pass on a CPU adds in a fixed order, unlike that of plain indexing."""
    return tensor.index_select(0, torch.tensor(rows, device=tensor.device))
