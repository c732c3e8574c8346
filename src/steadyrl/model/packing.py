"""Lays prompts and completions out as one row of segments, so that what they have in common is in it once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt, TokenIds
from steadyrl.model.attention import KeysAndValues
from steadyrl.model.chains import Chain
from steadyrl.model.network import Network, joined_positions
from steadyrl.model.packed import PackedLayout, Segment
from steadyrl.model.tape import Span

# Of the longest prompt. What follows a shared opening needs a mask, which costs more than a short one saves.
MIN_OPENING_SHARE = 0.25


@dataclass(frozen=True)
class Computed:
    """A prompt that an earlier pass has run, with the same weights."""

    prompt: Prompt
    keys_and_values: KeysAndValues


class Packing:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._ends: dict[Segment, int] = {}
        self._spans: list[Span] = []
        self._tokens = 0

    def add_prompts(self, prompts: Sequence[Prompt], beginnings: Mapping[Prompt, Computed]) -> list[Segment]:
        """The last segment of each. An opening that they share, such as a system prompt, is added once."""
        opening = self._opening(new := [prompt for prompt in prompts if prompt not in beginnings])
        shared = self._add(Segment(opening), new[0], 0) if opening else None
        segments = []
        for prompt in prompts:
            known = beginnings.get(prompt)
            before, after = (known.prompt, known.keys_and_values) if known else (Prompt("", opening), shared)
            ids, images = prompt.ids[len(before.ids) :], prompt.images[len(before.images) :]
            segment = Segment(ids, images, self._network.next_position(before), after)
            segments.append(self._add(segment, prompt, len(before.ids)))
        return segments

    def add_tails(self, chains: Sequence[Chain], after: Segment | KeysAndValues) -> list[int]:
        """For chains of one prompt, the places that predict their sampled tokens. Equal tails are added once.

        The prompt's last token is at -1 if it is not in this row.
        """
        first_position, starts, places = self._network.next_position(chains[0].prompt), {}, []
        prompt_end = self.last_place(after) if isinstance(after, Segment) else -1
        for chain in chains:
            if chain.tail and (chain.tail, chain.tail_images) not in starts:
                starts[chain.tail, chain.tail_images] = self._tokens
                segment = Segment(chain.tail, chain.tail_images, first_position, after)
                self._add(segment, chain.prompt, len(chain.prompt.ids))
            start = starts.get((chain.tail, chain.tail_images), 0)
            places += [prompt_end if at < 0 else start + at for at in chain.sources]
        return places

    def last_place(self, segment: Segment) -> int:
        return self._ends[segment] - 1

    def places(self, segment: Segment) -> list[int]:
        """Of its tokens, after those of the segments that it continues."""
        before = self.places(segment.after) if isinstance(segment.after, Segment) else []
        return [*before, *range(self._ends[segment] - len(segment.ids), self._ends[segment])]

    def __len__(self) -> int:
        return self._tokens

    def run(self, record: Iterable[Segment] = (), is_last: bool = False) -> tuple[Tensor, dict[Segment, KeysAndValues]]:
        """The last layer's states, [tokens, width], and what the segments in `record` saw.

        `is_last` says that no later pass has these prompts.
        """
        network, segments = self._network, list(self._ends)
        layout = PackedLayout(segments, record)
        ids = torch.tensor([[token for segment in segments for token in segment.ids]], device=network.device)
        positions = joined_positions([network.positions(one.ids, one.images) + one.first_position for one in segments])
        images = [image for segment in segments for image in segment.images]
        with network.replay.playing(self._spans, uses_up=is_last):
            hidden = network.run_laid_out(ids, images, positions.unsqueeze(-2).to(network.device), layout)
        return hidden[0], layout.recorded

    def _add(self, segment: Segment, prompt: Prompt, start: int) -> Segment:
        self._spans.append(Span(prompt, start, segment.ids))
        self._ends[segment] = self._tokens = self._tokens + len(segment.ids)
        return segment

    def _opening(self, prompts: Sequence[Prompt]) -> TokenIds:
        """It ends before any image, and leaves each prompt a token of its own."""
        if len(prompts) < 2:
            return ()
        placeholders = self._network.tower.reader.placeholder_ids if self._network.tower else ()
        columns = map(set, zip(*(prompt.ids[:-1] for prompt in prompts), strict=False))
        alike = takewhile(lambda column: len(column) == 1 and column.isdisjoint(placeholders), columns)
        ids = tuple(token for (token,) in alike)
        return ids if len(ids) >= MIN_OPENING_SHARE * max(len(prompt.ids) for prompt in prompts) else ()
