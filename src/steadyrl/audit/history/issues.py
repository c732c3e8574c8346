"""Matches issues to keywords. GitHub's search will not do: it goes by words, covers comments and stops at 1,000."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from steadyrl.core.errors import InputError

_LETTER = "[0-9a-z_\u00c0-\u052f]"  # of the scripts that put spaces between words; Chinese has no word boundaries


@dataclass(frozen=True)
class Issue:
    number: int
    title: str
    body: str
    state: str
    is_pull_request: bool


class Keywords:
    def __init__(self, keywords: Sequence[str], whole_words: bool, pull_requests: bool) -> None:
        if not all(keyword.strip() for keyword in keywords):
            raise InputError("An empty --keyword would match every issue. Give a word.")
        self._pull_requests = pull_requests
        self._pattern = re.compile("|".join(_pattern(keyword.casefold(), whole_words) for keyword in keywords))

    def match(self, issue: Issue) -> bool:
        counts = self._pull_requests or not issue.is_pull_request
        return counts and any(self._pattern.search(text.casefold()) for text in (issue.title, issue.body))


def _pattern(keyword: str, whole_words: bool) -> str:
    starts, ends = (whole_words and bool(re.match(_LETTER, edge)) for edge in (keyword[0], keyword[-1]))
    return f"(?<!{_LETTER})" * starts + re.escape(keyword) + f"(?!{_LETTER})" * ends
