"""Which changes `--param` means: a dotted path, a glob or a unique leaf name, followed through its renames."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable

from steadyrl.audit.history.changes import Change
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding

MAX_LISTED = 30


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def matching(pattern: str, keys: Collection[str]) -> list[str]:
    """A whole key, or else a whole section, or else the keys that end so."""
    if pattern in keys:
        return [pattern]
    if is_glob(pattern):
        return [key for key in keys if _fits(key, pattern)]
    return [key for key in keys if key.startswith(f"{pattern}.")] or [
        key for key in keys if key.endswith(f".{pattern}")
    ]


def is_wide(pattern: str, keys: Iterable[str]) -> bool:
    """Whether it stands for several settings on purpose."""
    return is_glob(pattern) or any(key.startswith(f"{pattern}.") for key in keys)


def the_one(pattern: str, candidates: Collection[str]) -> str:
    if len(candidates) > 1:
        listed = "".join(f"\n  {key}" for key in list(candidates)[:MAX_LISTED])
        raise InputError(f"{pattern} is ambiguous: {len(candidates)} settings fit it. Give one in full:{listed}")
    return next(iter(candidates))


def no_such_setting(pattern: str, path: str, keys: Collection[str]) -> InputError:
    if holder := next((key for key in keys if pattern.startswith((f"{key}.", f"{key}["))), None):
        return InputError(f"{holder} is one value in {path}, as a list always is. Ask for {holder}.")
    names = {name.lower(): key for key in keys for name in (key.rpartition(".")[2], key)}
    near = dict.fromkeys(names[name] for name in difflib.get_close_matches(pattern.lower(), names))
    fix = f"Did you mean {' or '.join(near)}?" if near else "Run steadyrl history without --param to see its keys."
    return InputError(f"{path} has no setting {pattern} in these revisions. {fix}")


class Lineage:
    """The names of some settings. It is shown the changes newest first, and learns the older names from them."""

    def __init__(self, names: Iterable[str], glob: str | None = None, ending: str | None = None) -> None:
        self.names, self._glob, self._ending = set(names), glob, ending
        self._others: dict[str, None] = {}

    def namesakes(self) -> list[Finding]:
        """Other settings that the same short name would once have meant."""
        others = ", ".join(key for key in self._others if key not in self.names)
        message = f"{self._ending} was also the name of {others}, whose changes are not listed."
        return [Finding("other-setting", "note", message, "Give that key in full.")] if others else []

    def includes(self, change: Change) -> bool:
        named = (change.param, change.previous_param or change.param)
        if change.param not in self.names and not (self._glob and any(_fits(key, self._glob) for key in named)):
            if self._ending and change.param.endswith(f".{self._ending}"):
                self._others[change.param] = None
            return False
        self.names.update(named)
        return True


def lineage_today(pattern: str, keys: Collection[str]) -> Lineage | None:
    """None if no key of today's file is meant."""
    if not (found := matching(pattern, keys)):
        return None
    if pattern not in keys and is_wide(pattern, found):
        return Lineage(found, pattern if is_glob(pattern) else f"{pattern}.*")
    return Lineage([the_one(pattern, found)], ending=None if pattern in keys else pattern)


def lineage_in_the_past(pattern: str, changes: Collection[Change]) -> Lineage | None:
    """For a key that is gone: it is followed forwards first, to the names that it has had since."""
    found = matching(
        pattern, dict.fromkeys(name for one in changes for name in (one.param, one.previous_param) if name)
    )
    if not found:
        return None
    later = {name: {name} for name in found}
    for change in reversed([change for change in changes if change.previous_param]):
        for names in later.values():
            if change.previous_param in names:
                names.add(change.param)
    if pattern in found or not is_wide(pattern, found):
        the_one(pattern, [name for name in found if not any(later[name] < names for names in later.values())])
    return Lineage(name for names in later.values() for name in names)


def _fits(key: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(key, glob) or fnmatch.fnmatchcase(key, f"*.{glob}")
