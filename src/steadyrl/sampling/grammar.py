"""Constrained decoding through llguidance: which tokens may come next in each row."""

import importlib.util
from collections.abc import Collection, Sequence
from typing import Any

from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.core.recipe import Constraint
from steadyrl.model.card import ModelCard


class Grammar:
    def __init__(self, constraint: Constraint, card: ModelCard, stop_ids: Collection[int]) -> None:
        if importlib.util.find_spec("llguidance") is None:
            raise InputError("sampling.constraint needs llguidance. Install it with `pip install llguidance`.")
        from llguidance import LLMatcher, hf

        self.constraint = constraint
        try:
            size = max(card.config.get_text_config().vocab_size, len(card.tokenizer))
            tokenizer: Any = card.tokenizer
            vocabulary = hf.from_tokenizer(tokenizer, n_vocab=size, eos_token=sorted(stop_ids))
        except Exception as error:
            raise InputError(f"sampling.constraint cannot be used with this tokenizer: {first_line(error)}") from None
        try:
            if constraint.json_schema is not None:
                source = LLMatcher.grammar_from_json_schema(constraint.json_schema)
            elif constraint.regex is not None:
                source = LLMatcher.grammar_from_regex(constraint.regex)
            else:
                source = LLMatcher.grammar_from_lark(str(constraint.lark))
            self._start = LLMatcher(vocabulary, source, log_level=0)
            self._start.deep_copy().compute_bitmask()
            if self._start.is_error():
                raise ValueError(self._start.get_error())
        except ValueError as error:
            raise InputError(f"sampling.constraint does not compile. Mend it:\n{str(error).strip()[:600]}") from None

    def follow(self, rows: int) -> "Followers":
        return Followers([self._start.deep_copy() for _ in range(rows)])


class Followers:
    """One matcher for each row of a batch, and the masks that each has given."""

    def __init__(self, matchers: list[Any]) -> None:
        self._matchers = matchers
        self.masks: list[list[bytes]] = [[] for _ in matchers]
        self._distinct: dict[bytes, bytes] = {}  # most masks repeat, and one copy is enough

    def next_masks(self, rows: Sequence[int]) -> list[bytes]:
        for row in rows:
            matcher = self._matchers[row]
            mask = matcher.compute_bitmask()
            if matcher.is_error():  # never sample on unconstrained
                raise RunError(f"sampling.constraint failed: {matcher.get_error().splitlines()[0]}. Simplify it.")
            self.masks[row].append(self._distinct.setdefault(mask, mask))
        return [self.masks[row][-1] for row in rows]

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        for row, token in zip(rows, tokens, strict=True):
            if not self._matchers[row].is_stopped():
                self._matchers[row].consume_token(token)
