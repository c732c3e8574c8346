"""Shares work among ranks by its tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from steadyrl.core.episodes import Prompt


@dataclass(frozen=True)
class Load:
    """One sequence. Its prompt is paid for once in each share that holds any of its neighbours with that prompt."""

    prompt: Prompt
    own_tokens: int


def balance(loads: Sequence[Load], ranks: int) -> list[range]:
    """The contiguous shares whose largest is the smallest, so at most `ranks - 1` groups are cut. Some may be empty."""
    opening = [len(load.prompt.ids) + load.own_tokens for load in loads]
    following = opening[:1] + [
        load.own_tokens if load.prompt == before.prompt else tokens
        for (before, load), tokens in zip(pairwise(loads), opening[1:], strict=True)
    ]

    def starts(capacity_tokens: int) -> list[int]:
        found, held_tokens = [0], 0
        for at, tokens in enumerate(following):
            if at and held_tokens + tokens > capacity_tokens:
                found.append(at)
                held_tokens = opening[at]
            else:
                held_tokens += tokens
        return found

    capacities = range(max(opening, default=0), sum(opening) + 1)
    cuts = starts(capacities[bisect_left(capacities, True, key=lambda tokens: len(starts(tokens)) <= ranks)])
    return [range(start, stop) for start, stop in pairwise([*cuts, *[len(loads)] * (ranks + 1 - len(cuts))])]
