"""Shares work among ranks by its tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from steadyrl.model.merged_sequence import MergedSequence


def balance(sequences: Sequence[MergedSequence], ranks: int) -> list[range]:
    """The contiguous shares whose largest is the smallest, so at most `ranks - 1` groups are cut. Some may be empty."""
    # A sequence pays for its prompt only if it is the first with that prompt in its share.
    tokens_if_first = [len(sequence.ids) for sequence in sequences]
    tokens_if_later = tokens_if_first[:1] + [
        len(sequence.ids) - (len(sequence.prompt.ids) if sequence.prompt == before.prompt else 0)
        for before, sequence in pairwise(sequences)
    ]

    def starts(capacity_tokens: int) -> list[int]:
        found, held_tokens = [0], 0
        for at, tokens in enumerate(tokens_if_later):
            if at and held_tokens + tokens > capacity_tokens:
                found.append(at)
                held_tokens = tokens_if_first[at]
            else:
                held_tokens += tokens
        return found

    capacities = range(max(tokens_if_first, default=0), sum(tokens_if_first) + 1)
    cuts = starts(capacities[bisect_left(capacities, True, key=lambda tokens: len(starts(tokens)) <= ranks)])
    return [range(start, stop) for start, stop in pairwise([*cuts, *[len(sequences)] * (ranks + 1 - len(cuts))])]
