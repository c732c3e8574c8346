"""Keeps the outputs of some layers over one batch of sampling, and knows which token each row belongs to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from steadyrl.core.episodes import Prompt, TokenIds


@dataclass(frozen=True)
class Span:
    """A part of a prompt, or, if it starts at the prompt's end, the beginning of a completion."""

    prompt: Prompt
    start: int
    ids: TokenIds


@dataclass(frozen=True)
class Kept:
    """One prompt's rows, followed by those of its completions."""

    outputs: dict[nn.Linear, Tensor]
    tail_starts: dict[TokenIds, int]

    def rows(self, span: Span) -> slice | None:
        start: int | None = span.start
        if span.start == len(span.prompt.ids):
            start = next((at for tail, at in self.tail_starts.items() if tail[: len(span.ids)] == span.ids), None)
        return None if start is None else slice(start, start + len(span.ids))


@dataclass(frozen=True)
class _Tail:
    prompt: Prompt
    ids: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)


class Tape:
    """The products of one batch in the order of their making. It is told of each pass beforehand."""

    def __init__(self, row_prompts: Sequence[Prompt], room_tokens: int) -> None:
        self._room_tokens, self.tokens = room_tokens, 0
        self._outputs: dict[nn.Linear, list[Tensor]] = {}
        self._prompt_places: dict[Prompt, list[int]] = {}
        self._tails = self._live = [_Tail(prompt) for prompt in row_prompts]

    @property
    def fits(self) -> bool:
        return self.tokens <= self._room_tokens

    def prefill(self, tokens: int, places: Mapping[Prompt, Sequence[int]]) -> None:
        self._prompt_places |= {prompt: [self.tokens + at for at in own] for prompt, own in places.items()}
        self.tokens += tokens

    def advance(self, tokens: Tensor) -> None:
        for place, (tail, token) in enumerate(zip(self._live, tokens.tolist(), strict=True), self.tokens):
            tail.ids.append(token)
            tail.places.append(place)
        self.tokens += len(tokens)

    def keep(self, rows: Sequence[int]) -> None:
        self._live = [self._live[row] for row in rows]

    def note(self, layer: nn.Linear, outputs: Tensor) -> None:
        if self.fits:
            self._outputs.setdefault(layer, []).append(outputs)
        else:
            self._outputs.clear()

    def by_prompt(self) -> dict[Prompt, Kept]:
        """Apart, so that each is freed once it has been learned from. The tape is used up."""
        if not self._outputs or not self.fits:
            return {}
        places = {tail.prompt: list(self._prompt_places.get(tail.prompt, ())) for tail in self._tails}
        kept = {prompt: Kept({}, {}) for prompt in places}
        for tail in self._tails:
            kept[tail.prompt].tail_starts[tuple(tail.ids)] = len(places[tail.prompt])
            places[tail.prompt] += tail.places
        rows = {prompt: torch.tensor(own, dtype=torch.long) for prompt, own in places.items()}
        for layer in list(self._outputs):
            whole = torch.cat([part.reshape(-1, layer.out_features) for part in self._outputs.pop(layer)])
            if len(whole) == self.tokens:  # an expert sees only some tokens
                for prompt, own in rows.items():
                    kept[prompt].outputs[layer] = whole.index_select(0, own)
        return kept
