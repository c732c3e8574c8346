"""The rewards that a recipe can name without a file. Each scores one completion."""

import re
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,3})?|[-+]?\.\d+")


Tags = str | list[str] | tuple[str, ...]
Message = Mapping[str, Any] | None  # the reply with its thinking set apart


def exact_match(
    completion: str, answer: Any, *, pattern: str | None = None, ignore_case: bool = False, message: Message = None
) -> float:
    """1 if the completion, or the last match of `pattern` in it, is the answer or one of a list of answers."""
    given = _last_match(pattern, message["content"] if message and pattern is None else completion)
    answers = answer if isinstance(answer, list | tuple) else [answer]
    options = [(text, ignore_case or isinstance(one, bool)) for one in answers for text in _spellings(one)]
    return float(given is not None and any(_same(given, *option) for option in options))


def regex(completion: str, *, pattern: str) -> float:
    """1 if `pattern` occurs anywhere in the completion."""
    return float(re.search(pattern, completion, re.DOTALL) is not None)


def tag_format(completion: str, *, tags: Tags = ("think", "answer"), prefill: str = "") -> float:
    """1 if the reply is each of `tags` once, in order, as in `<think>...</think><answer>...</answer>`."""
    return max(_follows_format(completion, tags), _follows_format(prefill + completion, tags))


def _follows_format(completion: str, tags: Tags) -> float:
    rest = completion.strip()
    for tag in [tags] if isinstance(tags, str) else tags:
        opening, closing = f"<{tag}>", f"</{tag}>"
        if not rest.startswith(opening) or completion.count(opening) != 1 or completion.count(closing) != 1:
            return 0.0
        if closing not in rest:
            return 0.0
        rest = rest.partition(closing)[2].lstrip()
    return float(not rest)


def math_answer(completion: str, answer: Any, *, message: Message = None) -> float | None:
    """1 if the completion's final answer equals the answer mathematically; None if the answer cannot be parsed.

    Of an answer in GSM8K's form, only what follows `####` counts.
    """
    from math_verify import parse, verify

    texts = [text.rpartition("####")[2].strip() for text in _spellings(answer)]
    golds = list(filter(None, (parse(text if "$" in text or "\\boxed" in text else f"${text}$") for text in texts)))
    given = parse(message["content"] if message else completion)
    return float(any(verify(gold, given) for gold in golds)) if golds else None


BUILT_IN: dict[str, Callable[..., float | None]] = {
    "exact_match": exact_match,
    "regex": regex,
    "format": tag_format,
    "math": math_answer,
}


def _spellings(answer: Any) -> list[str]:
    """A number as a person writes it: 0.00001 and not 1e-05, and 0.1 also where a column stored it as float32."""
    if not isinstance(answer, float | Decimal):
        return [str(answer)]
    written = [str(answer)]
    with suppress(OverflowError):
        as_float32 = [f"{answer:.{digits}g}" for digits in range(1, 10)]
        written += [text for text in as_float32 if struct.unpack("f", struct.pack("f", float(text)))[0] == answer][:1]
    return list(dict.fromkeys(f"{Decimal(text).normalize():f}" for text in written))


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
