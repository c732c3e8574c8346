"""Recurrent layers over one packed row, in which each completion starts from the state that its prompt left."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from steadyrl.model.recurrent import MIN_LEARNED_TOKENS, Mixer, RecurrentState, stacked
from steadyrl.model.segment import Segment

# Completions run together, padded on the right, while the shortest has this share of the longest's tokens.
MIN_FILLED_SHARE = 0.8
CHEAP_PADDING_TOKENS = 16


class PackedRecurrence:
    """For the layers of one pass, which share its batches."""

    def __init__(self, segments: Sequence[Segment], record: Segment | None, device: torch.device) -> None:
        self._record = record
        self._batches = _batches(segments, record)
        starts = dict(zip(segments, accumulate((len(one.ids) for one in segments), initial=0), strict=False))
        sources: list[int] = []
        places: dict[Segment, range] = {}
        self._sizes = []
        for batch in self._batches:
            tokens = max(len(batch[0].ids), MIN_LEARNED_TOKENS if batch[0].after is not None else 1)
            self._sizes.append(len(batch) * tokens)
            for segment in batch:  # no token sees the padding after it, so that may be any token
                places[segment] = range(len(sources), len(sources) + len(segment.ids))
                sources += [starts[segment] + min(at, len(segment.ids) - 1) for at in range(tokens)]
        self._sources = torch.tensor(sources, device=device)
        self._places = torch.tensor([place for segment in segments for place in places[segment]], device=device)

    def __call__(self, mixer: Mixer, hidden: Tensor) -> tuple[Tensor, RecurrentState]:
        """[1, tokens, width] in and out, and the state after the segment `record`."""
        states: dict[Segment | None, RecurrentState] = {None: ()}
        outputs = []
        for batch, inputs in zip(
            self._batches, hidden[0].index_select(0, self._sources).split(self._sizes), strict=True
        ):
            before = [one.after[mixer.module] if isinstance(one.after, dict) else states[one.after] for one in batch]
            output, states[batch[0]] = mixer(inputs.unflatten(0, (len(batch), -1)), stacked(before))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._places)[None], states[self._record]


def _batches(segments: Sequence[Segment], record: Segment | None) -> list[list[Segment]]:
    """Padding would spoil the state that a segment leaves, so one whose state is needed runs alone, and first."""
    needed = {record, *(segment.after for segment in segments if isinstance(segment.after, Segment))}
    alone = [segment for segment in segments if segment in needed or segment.after is None]
    assert all(len(one.ids) >= MIN_LEARNED_TOKENS for one in alone if one.after is not None)
    batches: list[list[Segment]] = []
    others = [segment for segment in segments if segment not in needed and segment.after is not None]
    for segment in sorted(others, key=lambda one: -len(one.ids)):
        longest = len(batches[-1][0].ids) if batches else 0
        if not batches or len(segment.ids) < min(MIN_FILLED_SHARE * longest, longest - CHEAP_PADDING_TOKENS):
            batches.append([])
        batches[-1].append(segment)
    return [[segment] for segment in alone] + batches
