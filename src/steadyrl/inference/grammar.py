"""Constrained decoding through llguidance: which tokens may come next in each row."""

import importlib.util
from collections.abc import Collection
from typing import Any

from cachetools import LRUCache

from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.core.recipe import Constraint
from steadyrl.model.info import ModelInfo


class Grammar:
    def __init__(self, constraint: Constraint, info: ModelInfo, stop_ids: Collection[int]) -> None:
        if importlib.util.find_spec("llguidance") is None:
            raise InputError("sampling.constraint needs llguidance. Install it with `pip install llguidance`.")
        from llguidance import LLMatcher, hf

        self.constraint = constraint
        self._distinct_masks: LRUCache[bytes, bytes] = LRUCache(1024)  # most masks repeat, and one copy is enough
        try:
            size = max(info.config.get_text_config().vocab_size, len(info.tokenizer))
            tokenizer: Any = info.tokenizer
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

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self._start.deep_copy(), self._distinct_masks)


class GrammarMatcher:
    """Follows one reply, and keeps the mask that each of its tokens was drawn under."""

    def __init__(self, matcher: Any, distinct_masks: LRUCache[bytes, bytes]) -> None:
        self._matcher, self._distinct_masks = matcher, distinct_masks
        self._next_mask = b""
        self.masks: list[bytes] = []

    def next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # never sample on unconstrained
            raise RunError(f"sampling.constraint failed: {self._matcher.get_error().splitlines()[0]}. Simplify it.")
        self._next_mask = self._distinct_masks.setdefault(mask, mask)
        return self._next_mask

    def advance(self, token: int) -> None:
        self.masks.append(self._next_mask)
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
