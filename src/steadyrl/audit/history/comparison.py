"""The differences between two sets of values, with renamed and moved keys told from new ones."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from steadyrl.audit.configs.settings import Setting
from steadyrl.audit.frameworks.keys import Keys

Kind = Literal["changed", "added", "removed", "key_renamed", "key_moved"]
Values = Mapping[str, Setting]

MAX_PAIRS = 100_000  # of an old and a new key to weigh in one commit; beyond it, they are removed and added
_COUNTERPARTS = (
    *({"low", "high"}, {"min", "max"}, {"prompt", "response", "completion"}, {"train", "eval"}, {"train", "val"}),
    *({"actor", "critic", "reward", "ref"}, {"update", "experience"}, {"input", "output"}),
)
_FILLERS = {
    "use",
    "enable",
    "enabled",
    "is",
    "num",
    "n",
    "max",
    "min",
    "size",
    "per",
    "for",
    "the",
    "path",
    "name",
    "",
    "target",
}


@dataclass(frozen=True)
class Difference:
    kind: Kind
    key: str
    before: Setting | None
    after: Setting | None
    previous_key: str | None = None


def same(one: Any, other: Any) -> bool:
    """1 is 1.0 and is not true, and NaN is itself."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(value, other[key]) for key, value in one.items())
    return bool(one == other or (one != one and other != other)) and isinstance(one, bool) == isinstance(other, bool)


def alike(one: Setting | None, other: Setting | None) -> bool:
    return one is other or (one is not None and other is not None and same(one.value, other.value))


def compare(before: Values, after: Values, keys: Keys) -> list[Difference]:
    """In the order of the file, and then the removed keys."""
    differing = [
        key
        for key, new in after.items()
        if (old := before.get(key)) is not new and not (old and (old.value is new.value or same(old.value, new.value)))
    ]
    gone = [key for key in before if key not in after]
    added = [key for key in differing if key not in before]
    # An empty section that is filled, or the reverse, is no setting of its own.
    sections = {key.rsplit(".", depth)[0] for key in (*gone, *added) for depth in range(1, key.count(".") + 1)}
    gone = [key for key in gone if not (key in sections and before[key].value in (None, {}))]
    added = [key for key in added if not (key in sections and after[key].value in (None, {}))]
    sources = _Pairing(before, after, keys).sources(gone, added) if gone and added else {}

    differences, is_new = [], set(added)
    for key in differing:
        if key in before:
            differences.append(Difference("changed", key, before[key], after[key]))
        elif source := sources.get(key):
            kind: Kind = "key_moved" if _leaf(source) == _leaf(key) else "key_renamed"
            kind = kind if alike(before[source], after[key]) else "changed"
            differences.append(Difference(kind, key, before[source], after[key], source))
        elif key in is_new:
            differences.append(Difference("added", key, None, after[key]))
    kept = set(sources.values())
    return differences + [Difference("removed", key, before[key], None) for key in gone if key not in kept]


class _Pairing:
    def __init__(self, before: Values, after: Values, keys: Keys) -> None:
        self._before, self._after, self._keys = before, after, keys
        self._old_places, self._new_places = _places(before, after), _places(after, before)
        self._leaves = Counter(map(_leaf, (*before, *after)))
        self._values = Counter(repr(before[key].value) for key in self._old_places)
        self._values.update(repr(after[key].value) for key in self._new_places)

    def sources(self, gone: list[str], added: list[str]) -> dict[str, str]:
        """Each new key's old name. The best pairs go first, and one key may be split in two, as into min and max."""
        by_part: dict[str, list[str]] = defaultdict(list)
        for old in gone:
            for part in self._parts(old) | {self._keys.renamed.get(old, old)}:
                by_part[part].append(old)
        candidates = {new: [by_part.get(part, []) for part in (*self._parts(new), new)] for new in added}
        if sum(len(olds) for lists in candidates.values() for olds in lists) > MAX_PAIRS:
            candidates = {new: [olds for olds in lists if len(olds) < 10] for new, lists in candidates.items()}
        pairs = dict.fromkeys((old, new) for new, lists in candidates.items() for olds in lists for old in olds)
        scores = {pair: score for pair in pairs if (score := self._score(*pair))}
        sources: dict[str, str] = {}
        taken: dict[str, str] = {}
        for old, new in sorted(scores, key=scores.__getitem__, reverse=True):
            if new not in sources and (old not in taken or self._is_split(old, new, taken[old])):
                sources[new] = old
                taken.setdefault(old, new)
        return sources

    def _parts(self, key: str) -> set[str]:
        """Only keys that share one of these are weighed."""
        value = (self._before.get(key) or self._after[key]).value
        words = (f".{word}" for word in _words(key) - _FILLERS)
        return {f"{_section(key)}.", f".{_leaf(key)}", *words, *[f"={value}"] * _is_telling(value)}

    def _score(self, old: str, new: str) -> float:
        """0 if `new` is another setting."""
        value, new_value = self._before[old].value, self._after[new].value
        equal, in_place = same(value, new_value), self._old_places[old] == self._new_places[new]
        if self._keys.renamed.get(old) == new:
            return 8 + equal
        if (self._keys.is_current(old) and self._keys.is_current(new)) or _are_counterparts(old, new):
            return 0
        if _leaf(old) == _leaf(new):  # a name such as `enabled` needs more than itself
            path = _overlap(set(old.split(".")[:-1]), set(new.split(".")[:-1]))
            is_rare = self._leaves[_leaf(old)] == 2 or equal
            has_meaning = bool(_words(old) - _FILLERS) and is_rare
            related = _leaf(_section(old)) == _leaf(_section(new)) or (equal and path >= 0.5)
            return 4 + 2 * equal + path if has_meaning or related else 0
        words = _overlap(_words(old), _words(new)) if (_words(old) & _words(new)) - _FILLERS else 0
        is_evidence = equal and _is_telling(value)
        if _section(old) != _section(new):
            is_unique = self._values[repr(value)] == 2
            return 1 + words if is_evidence and (words >= 0.5 or (is_unique and (words or in_place))) else 0
        spelling = difflib.SequenceMatcher(None, _leaf(old), _leaf(new)).ratio()
        if equal and (words >= 0.5 or spelling >= 0.8 or bool(words) + in_place + is_evidence >= 2):
            return 2 + spelling + in_place / 2
        return spelling if in_place and spelling >= 0.85 and isinstance(value, type(new_value)) else 0

    def _is_split(self, old: str, new: str, first: str) -> bool:
        extends = _words(old) < _words(new) and _words(old) < _words(first)
        return extends and _section(new) == _section(first) and alike(self._before[old], self._after[new])


def _places(values: Iterable[str], others: Values) -> dict[str, str | None]:
    """For each key that only these have, the nearest key above it that both have."""
    places, above = {}, None
    for key in values:
        if key in others:
            above = key
        else:
            places[key] = above
    return places


def _are_counterparts(old: str, new: str) -> bool:
    ours, theirs = (set(re.split(r"[._-]", key.lower())) for key in (old, new))
    return any(group & (ours - theirs) and group & (theirs - ours) for group in _COUNTERPARTS)


def _is_telling(value: Any) -> bool:
    return value not in (None, 0, 1, "", [], {})


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _words(key: str) -> set[str]:
    return set(re.split(r"[_-]", _leaf(key).lower()))


def _overlap(one: set[str], other: set[str]) -> float:
    return len(one & other) / max(1, len(one | other))
