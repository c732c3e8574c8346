"""Joins turns into the sequences that are run, so that a transcript is computed once and not once per turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from steadyrl.core.episodes import Prompt, TokenIds, Turn
from steadyrl.core.pictures import Picture


@dataclass(frozen=True)
class Chain:
    """Turns of which each continues the one before. A single turn is a chain of one."""

    turns: range  # positions among the turns that were given
    prompt: Prompt  # the first turn's
    tail: TokenIds  # all that follows it, but for the last token, from which nothing is predicted
    tail_images: tuple[Picture, ...]
    sources: tuple[int, ...]  # where in the tail each sampled token is predicted; -1 is the prompt's last token


def link(turns: Sequence[Turn]) -> list[Chain]:
    starts = [at for at in range(len(turns)) if at == 0 or not continues(turns[at - 1], turns[at].prompt)]
    chains = []
    for start, stop in pairwise([*starts, len(turns)]):
        prompt, last = turns[start].prompt, turns[stop - 1]
        firsts = ((len(turn.prompt.ids) - len(prompt.ids) - 1, turn) for turn in turns[start:stop])
        sources = tuple(at for first, turn in firsts for at in range(first, first + len(turn.sampled_ids)))
        tail = last.prompt.ids[len(prompt.ids) :] + last.sampled_ids[:-1]
        chains.append(Chain(range(start, stop), prompt, tail, last.prompt.images[len(prompt.images) :], sources))
    return chains


def continues(turn: Turn, prompt: Prompt) -> bool:
    before = turn.prompt
    return (
        len(prompt.ids) > len(before.ids)
        and prompt.ids[: len(before.ids) + len(turn.sampled_ids)] == before.ids + turn.sampled_ids
        and prompt.images[: len(before.images)] == before.images
    )
