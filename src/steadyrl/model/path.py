"""The two things asked of a model's layers, whichever path runs them: scoring known tokens and extending rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.model.network import Network


@dataclass(frozen=True)
class Pass:
    turns: list[int]  # positions among the turns that were asked for
    hidden: Tensor  # [their sampled tokens, width]: the state from which each of those tokens is predicted


class Decoder(Protocol):
    hidden: Tensor  # [rows, width]: the state from which each row's next token is predicted

    def keep(self, rows: Sequence[int]) -> None:
        """Continue with these rows, in this order."""

    def advance(self, tokens: Tensor) -> None:
        """Append one token to each row."""


class Path(Protocol):
    shares_prefix: bool

    def on(self, network: Network) -> "Path":
        """The same path, for another copy of the model."""

    def passes(self, turns: Sequence[Turn], turns_per_pass: int) -> Iterator[Pass]:
        """With gradients on, run the backward pass of each before asking for the next, and exhaust the iterator.

        The turns of one transcript run as one sequence, and count as one towards `turns_per_pass`.
        """

    def decoder(
        self, prompts: Sequence[Prompt], owners: Sequence[int], extended: Mapping[Prompt, Prompt] | None = None
    ) -> Decoder:
        """One row for each entry of `owners`, a position in `prompts`. A plain path takes a single prompt.

        `extended` gives the prompt that each begins with. If the last decoder had that one, it need not run again.
        Without `extended`, nothing is kept for the next decoder.
        """

    def forget(self) -> None:
        """Drop what is kept of the last decoder."""
