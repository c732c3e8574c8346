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

    def __init__(self, path: str, pages: Iterator[list[Listed]], excluded_pages: Iterator[list[Listed]]) -> None:
        self.path, self._pages, self._excluded_pages = path, pages, excluded_pages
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
        self._queues: list[_Queue] = []
        self._merged: tuple[str, ...] = ()  # the last commit's parents, if it was a merge

    def watch(self, paths: Collection[str], start: str) -> None:
        # A path that only one side of a merge still has, as after a rename, is not listed from the merge itself.
        kept = [queue for queue in self._queues if queue.path in paths]
        self._queues = kept + [
            _Queue(path, self._listing(path, sha), self._listing(path, self._exclude) if self._exclude else iter(()))
            for path in sorted({*paths} - {queue.path for queue in kept})
            for sha in (start, *self._merged)
        ]

    def __iter__(self) -> Iterator[Touch]:
        while firsts := {queue: first for queue in self._queues if (first := queue.first())}:
            newest = self._newest(firsts)
            queues = [queue for queue, first in firsts.items() if first.commit.sha == newest.sha]
            for queue in queues:
                queue.drop()
            self._merged = newest.parents if len(newest.parents) > 1 else ()
            yield Touch(newest, frozenset(queue.path for queue in queues))

    def _newest(self, firsts: dict[_Queue, Listed]) -> Commit:
        def is_behind(sha: str) -> bool:
            others = ((queue, first.commit) for queue, first in firsts.items() if first.commit.sha != sha)
            return any(sha in commit.parents or sha in queue.ahead for queue, commit in others)

        ready = {queue: first for queue, first in firsts.items() if not is_behind(first.commit.sha)} or firsts
        dated = [(first.committed or _LONG_AGO, queue.path, first.commit) for queue, first in ready.items()]
        latest, _, newest = max(dated, key=lambda entry: entry[0])
        for moment, path, commit in dated:  # a rebase gives many commits one second, so ask which reaches which
            if moment == latest and commit.sha != newest.sha:
                reached = next(self._listing(path, newest.sha), [])
                newest = newest if any(one.commit.sha == commit.sha for one in reached) else commit
        return newest
