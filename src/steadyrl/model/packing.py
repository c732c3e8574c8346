"""Lays prompts and completions out as one row of segments, so that what they have in common is in it once."""

import operator
from collections.abc import Collection, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt, TokenIds
from steadyrl.model.attention import KeysAndValues
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network, joined_positions
from steadyrl.model.packed_attention import PackedLayout, Segment

# Of the longest prompt. What follows a shared prefix needs a mask, which costs more than a short prefix saves.
MIN_PREFIX_SHARE = 0.25


def common_length(ids: TokenIds, other: TokenIds) -> int:
    return sum(takewhile(bool, map(operator.eq, ids, other)))


def shared_prefix(prompts: Sequence[Prompt], image_ids: Collection[int]) -> TokenIds:
    """What all prompts start with, if it is worth computing once. It ends before any image and any last token."""
    if len(prompts) < 2:
        return ()
    first = tuple(takewhile(lambda token: token not in image_ids, prompts[0].ids))
    ids = first[: min(common_length(first, prompt.ids[:-1]) for prompt in prompts)]
    return ids if len(ids) >= MIN_PREFIX_SHARE * max(len(prompt.ids) for prompt in prompts) else ()


class PackedRow:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._ends: dict[Segment, int] = {}
        self.tokens = 0

    def add_prompts(self, prompts: Sequence[Prompt]) -> list[Segment]:
        """The last segment of each. A prefix that they share, such as a system prompt, is added once."""
        tower = self._network.tower
        prefix = shared_prefix(prompts, tower.reader.placeholder_ids if tower else ())
        shared = self._add(Segment(prefix)) if prefix else None
        return [self._add(Segment(prompt.ids[len(prefix) :], prompt.images, len(prefix), shared)) for prompt in prompts]

    def add_suffixes(self, sequences: Sequence[MergedSequence], prompt: Segment | KeysAndValues) -> list[int]:
        """For sequences with one prompt, the places that predict their sampled tokens. Equal suffixes are added once.

        The prompt's last token is at -1 if it is not in this row.
        """
        first_position = self._network.next_position(sequences[0].prompt)
        prompt_end = self._ends[prompt] - 1 if isinstance(prompt, Segment) else -1
        starts, places = {}, []
        for sequence in sequences:
            suffix = sequence.suffix_ids, sequence.suffix_images
            if sequence.suffix_ids and suffix not in starts:
                starts[suffix] = self.tokens
                self._add(Segment(*suffix, first_position, prompt))
            start = starts.get(suffix, 0)
            places += [prompt_end if offset < 0 else start + offset for offset in sequence.predicting_offsets]
        return places

    def run(self, record: Segment | None = None) -> tuple[Tensor, KeysAndValues]:
        """The last layer's states, [tokens, width], and the keys and values that the segment `record` saw."""
        network, segments = self._network, list(self._ends)
        layout = PackedLayout(segments, record, network.two_way_image_id)
        ids = torch.tensor([token for segment in segments for token in segment.ids], device=network.device)
        positions = joined_positions([network.positions(one.ids, one.images) + one.first_position for one in segments])
        images = [image for segment in segments for image in segment.images]
        return network.run_packed(ids, images, positions.to(network.device), layout), layout.recorded

    def _add(self, segment: Segment) -> Segment:
        self.tokens += len(segment.ids)
        self._ends[segment] = self.tokens
        return segment
