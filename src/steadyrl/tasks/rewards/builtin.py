"""The rewards that a recipe can name without a file. Each scores one completion."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|0|[1-9]\d*)(\.\d+)?")


def exact_match(completion: str, answer: Any, *, pattern: str | None = None, ignore_case: bool = False) -> float:
    """1 if the completion, or the last match of `pattern` in it, is the answer or one of a list of answers."""
    given = _last_match(pattern, completion)
    answers = answer if isinstance(answer, list | tuple) else [answer]
    return float(given is not None and any(_same(given, str(option), ignore_case) for option in answers))


def regex(completion: str, *, pattern: str) -> float:
    """1 if `pattern` occurs anywhere in the completion."""
    return float(re.search(pattern, completion, re.DOTALL) is not None)


def tag_format(completion: str, *, tags: str | list[str] | tuple[str, ...] = ("think", "answer")) -> float:
    """1 if the completion is each of `tags` once, in order, as in `<think>...</think><answer>...</answer>`."""
    rest = completion.strip()
    for tag in [tags] if isinstance(tags, str) else tags:
        opening, closing = f"<{tag}>", f"</{tag}>"
        if not rest.startswith(opening) or completion.count(opening) != 1 or completion.count(closing) != 1:
            return 0.0
        if closing not in rest:
            return 0.0
        rest = rest.partition(closing)[2].lstrip()
    return float(not rest)


def math_answer(completion: str, answer: Any) -> float | None:
    """1 if the completion's final answer equals the answer mathematically; None if the answer cannot be parsed.

    Of an answer in GSM8K's form, only what follows `####` counts.
    """
    from math_verify import parse, verify

    text = str(answer).rpartition("####")[2].strip()
    gold = parse(text if "$" in text or "\\boxed" in text else f"${text}$")
    return float(verify(gold, parse(completion))) if gold else None


BUILT_IN: dict[str, Callable[..., float | None]] = {
    "exact_match": exact_match,
    "regex": regex,
    "format": tag_format,
    "math": math_answer,
}


def _last_match(pattern: str | None, completion: str) -> str | None:
    if pattern is None:
        return completion
    matches = list(re.finditer(pattern, completion, re.DOTALL))
    return matches[-1][min(1, matches[-1].re.groups)] if matches else None


def _same(given: str, answer: str, ignore_case: bool) -> bool:
    given, answer = given.strip(), answer.strip()
    if _NUMBER.fullmatch(given) and _NUMBER.fullmatch(answer):  # 4 is 4.0, and 1,000 is 1000
        return Decimal(given.replace(",", "")) == Decimal(answer.replace(",", ""))
    return given.casefold() == answer.casefold() if ignore_case else given == answer
