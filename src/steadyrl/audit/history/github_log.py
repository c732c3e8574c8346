"""The API lists the commits of one path at a time. This merges such listings into one log."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from steadyrl.audit.history.repository import Commit, Touch

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Listed:
    commit: Commit
    committed: datetime | None


Listing = Callable[[str, str], Iterator[list[Listed]]]  # the pages for a path, from a commit back


class _Queue:
    """One path's commits. A page is fetched only when it is needed."""

    def __init__(self, pages: Iterator[list[Listed]], excluded_pages: Iterator[list[Listed]]) -> None:
        self._pages, self._excluded_pages = pages, excluded_pages
        self._items: deque[Listed] = deque()
        self._excluded: set[str] = set()
        self._excluded_until: datetime | None = None
        self._is_a_line = True
        self.ahead: set[str] = set()

    def first(self) -> Listed | None:
        while True:
            if not self._items:
                self._items.extend(next(self._pages, ()))
                self.ahead = {one.commit.sha for one in self._items}
            if not self._items or not self._is_excluded(self._items[0]):
                return self._items[0] if self._items else None
            if self._is_a_line:  # all that follow are its ancestors
                self._pages, self._items, self.ahead = iter(()), deque(), set()
            else:
                self.drop()

    def drop(self) -> None:
        commit = self._items.popleft().commit
        self._is_a_line &= len(commit.parents) < 2
        self.ahead.discard(commit.sha)

    def _is_excluded(self, listed: Listed) -> bool:
        while self._excluded_until is None or self._excluded_until >= (listed.committed or _LONG_AGO):
            if not (page := next(self._excluded_pages, None)):
                break
            self._excluded.update(one.commit.sha for one in page)
            self._excluded_until = page[-1].committed
        return listed.commit.sha in self._excluded


class GitHubLog:
    def __init__(self, listing: Listing, exclude: str | None) -> None:
        self._listing, self._exclude = listing, exclude
        self._queues: dict[str, _Queue] = {}

    def watch(self, paths: Collection[str], start: str) -> None:
        def queue(path: str) -> _Queue:
            return _Queue(self._listing(path, start), self._listing(path, self._exclude) if self._exclude else iter(()))

        self._queues = {path: self._queues.get(path) or queue(path) for path in sorted(paths)}

    def __iter__(self) -> Iterator[Touch]:
        while firsts := {path: first for path, queue in self._queues.items() if (first := queue.first())}:
            newest = self._newest(firsts)
            paths = frozenset(path for path, first in firsts.items() if first.commit.sha == newest.sha)
            for path in paths:
                self._queues[path].drop()
            yield Touch(newest, paths)

    def _newest(self, firsts: dict[str, Listed]) -> Commit:
        def is_behind(listed: Listed) -> bool:
            sha = listed.commit.sha
            return any(
                sha in first.commit.parents or (sha != first.commit.sha and sha in self._queues[path].ahead)
                for path, first in firsts.items()
            )

        ready = {path: first for path, first in firsts.items() if not is_behind(first)} or firsts
        latest = max(first.committed or _LONG_AGO for first in ready.values())
        (_, newest), *tied = [
            (path, one.commit) for path, one in ready.items() if (one.committed or _LONG_AGO) == latest
        ]
        for path, commit in tied:  # a rebase gives many commits one second, so ask which of them reaches the other
            if commit.sha != newest.sha:
                reached = next(self._listing(path, newest.sha), [])
                newest = newest if any(one.commit.sha == commit.sha for one in reached) else commit
        return newest
