"""Joins turns into the sequences that are run, so that a transcript is computed once and not once per turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from steadyrl.core.episodes import Prompt, Routes, TokenIds, Turn
from steadyrl.core.images import ImageRef


@dataclass(frozen=True)
class MergedSequence:
    """Turns of which each continues the one before. Most sequences hold a single turn."""

    turns: tuple[Turn, ...]

    @property
    def prompt(self) -> Prompt:
        return self.turns[0].prompt

    @property
    def ids(self) -> TokenIds:
        return self.turns[-1].prompt.ids + self.turns[-1].sampled_ids

    @property
    def loss_mask(self) -> list[bool]:
        """True for each of `ids` that the model sampled."""
        mask: list[bool] = []
        for turn in self.turns:
            mask += [False] * (len(turn.prompt.ids) - len(mask)) + [True] * len(turn.sampled_ids)
        return mask

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @cached_property
    def suffix_ids(self) -> TokenIds:
        """What the model reads after the prompt. The last token is left out, since nothing is predicted from it."""
        return self.ids[len(self.prompt.ids) : -1]

    @cached_property
    def routes(self) -> "Routes | None":
        """The sampler's, for every token but the last."""
        parts = [turn.routes for turn in self.turns if turn.routes is not None]
        if len(parts) < len(self.turns):
            return None
        assert sum(map(len, parts)) == len(self.ids) - 1, "the engine and the learner join the same turns"
        return np.concatenate(parts)

    def without_routes(self) -> "MergedSequence":
        return MergedSequence(tuple(replace(turn, routes=None) for turn in self.turns))

    @property
    def suffix_images(self) -> tuple[ImageRef, ...]:
        return self.turns[-1].prompt.images[len(self.prompt.images) :]

    @property
    def predicting_offsets(self) -> list[int]:
        """Where in the suffix each sampled token is predicted. -1 is the prompt's last token."""
        return [offset for offset, sampled in enumerate(self.loss_mask[len(self.prompt.ids) :], start=-1) if sampled]


def continues(prompt: Prompt, last: Turn) -> bool:
    """A reply's last token is predicted and not read, so the next prompt may show another in its place."""
    read = last.prompt.ids + last.sampled_ids[:-1]
    return len(prompt.ids) > len(read) and prompt.extends(read, last.prompt.images)


def merge_turns(turns: Sequence[Turn]) -> list[MergedSequence]:
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and continues(turn.prompt, runs[-1][-1]):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [MergedSequence(tuple(run)) for run in runs]
