"""Lays prompts and completions out as one row of segments, so that what they have in common is in it once."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt, Routes, TokenIds
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network, joined_positions
from steadyrl.model.packed_attention import PackedLayout
from steadyrl.model.recurrent import MIN_LEARNED_TOKENS
from steadyrl.model.routing import Routing, rerouted_shares
from steadyrl.model.segment import LayerStates, Segment

# Of the longest prompt. What follows a shared prefix needs a mask, which costs more than a short prefix saves.
MIN_PREFIX_SHARE = 0.25


def common_length(ids: TokenIds, other: TokenIds) -> int:
    return sum(takewhile(bool, map(operator.eq, ids, other)))


def shared_prefix(prompts: Sequence[Prompt], image_ids: Collection[int], own_tokens: int = 1) -> TokenIds:
    """What all prompts start with, if it is worth computing once. It leaves each its images and `own_tokens`."""
    if len(prompts) < 2:
        return ()
    first = tuple(takewhile(lambda token: token not in image_ids, prompts[0].ids))
    ids = first[: min(common_length(first, prompt.ids[:-own_tokens]) for prompt in prompts)]
    return ids if len(ids) >= MIN_PREFIX_SHARE * max(len(prompt.ids) for prompt in prompts) else ()


@dataclass(frozen=True)
class RowOutput:
    hidden: Tensor  # [tokens, width]: the last layer's
    recorded: LayerStates
    rerouted: Tensor | None  # [tokens]: the share of routers that chose other experts than they had in the sampler


class PackedRow:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._ends: dict[Segment, int] = {}
        self.tokens = 0

    def add_prompts(self, sequences: Sequence[MergedSequence]) -> list[Segment]:
        """The last segment of each one's prompt. A prefix that they share, such as a system prompt, is added once."""
        tower, own_tokens = self._network.tower, MIN_LEARNED_TOKENS if self._network.mixers else 1
        prefix = shared_prefix(
            [one.prompt for one in sequences], tower.reader.placeholder_ids if tower else (), own_tokens
        )
        start = len(prefix)
        shared = self._add(Segment(prefix, routes=_routes(sequences[0], 0, start))) if prefix else None
        segments = []
        for sequence in sequences:
            prompt = sequence.prompt
            routes = _routes(sequence, start, len(prompt.ids))
            segments.append(self._add(Segment(prompt.ids[start:], prompt.images, start, shared, routes)))
        return segments

    def add_suffixes(self, sequences: Sequence[MergedSequence], prompt: Segment | LayerStates) -> list[int]:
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
                self._add(Segment(*suffix, first_position, prompt, _routes(sequence, len(sequence.prompt.ids), None)))
            start = starts.get(suffix, 0)
            places += [prompt_end if offset < 0 else start + offset for offset in sequence.predicting_offsets]
        return places

    def run(self, record: Segment | None = None) -> RowOutput:
        """`record` is a prompt that later passes will continue."""
        network, segments = self._network, list(self._ends)
        routes = [segment.routes for segment in segments if segment.routes is not None]
        routing, sampled = None, None
        if network.routers and len(routes) == len(segments):
            sampled = torch.from_numpy(np.concatenate(routes)).to(network.device, torch.long)
            routing = Routing(network.routers, sampled if network.replays_routing else None)
        layout = PackedLayout(segments, record, network.two_way_image_id, routing)
        ids = torch.tensor([token for segment in segments for token in segment.ids], device=network.device)
        positions = joined_positions([network.positions(one.ids, one.images) + one.first_position for one in segments])
        images = [image for segment in segments for image in segment.images]
        hidden = network.run_packed(ids, images, positions.to(network.device), layout)
        chosen = routing.chosen if routing else None
        rerouted = None if chosen is None or sampled is None else rerouted_shares(chosen, sampled)
        return RowOutput(hidden, layout.recorded, rerouted)

    def _add(self, segment: Segment) -> Segment:
        self.tokens += len(segment.ids)
        self._ends[segment] = self.tokens
        return segment


def _routes(sequence: MergedSequence, start: int, end: int | None) -> "Routes | None":
    return None if sequence.routes is None else sequence.routes[start:end]
