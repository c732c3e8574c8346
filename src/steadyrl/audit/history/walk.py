"""Goes back through the commits that touch a config or a file that it builds on, and compares each with its parent."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from steadyrl.audit.frameworks.keys import Keys
from steadyrl.audit.history.comparison import Difference, alike, compare
from steadyrl.audit.history.file_renames import earlier_name
from steadyrl.audit.history.repository import Commit, Touch, commits_touching
from steadyrl.audit.history.snapshot import Files, Snapshot, SnapshotReader
from steadyrl.core.findings import Finding, Notify


@dataclass(frozen=True)
class RevisionDiff:
    commit: Commit
    before_sha: str | None  # its parent, or the nearest ancestor at which the file parses
    before: Snapshot
    after: Snapshot
    differences: tuple[Difference, ...]


class Walk:
    """Up to the first merge that matters, history is a line, and each commit starts where the newer one's parent was.
    Beyond it, both sides of each commit are read afresh.
    """

    def __init__(self, reader: SnapshotReader, keys: Keys, notify: Notify) -> None:
        self._reader, self._repository = reader, reader.repository
        self._keys, self._notify = keys, notify
        self._names: list[str] = []  # that the file may have from here back
        self._waiting: dict[frozenset[object], list[tuple[Commit, Snapshot]]] = defaultdict(list)
        self._overruled: set[tuple[str, str]] = set()  # a commit, and a key whose change never left its branch

    def steps(self, head: str, state: Snapshot, since: str | None) -> Iterator[RevisionDiff]:
        log, watched, self._names = self._repository.log(since), set(state.files), [state.path]
        log.watch(watched, head)
        seen: set[str] = set()
        fork: str | None = None
        for touch in log:
            commit = touch.commit
            if commit.sha in seen:
                continue
            seen.add(commit.sha)
            if commit.is_cut_off:
                message = f"This clone is shallow and ends at {commit.sha[:10]}, so earlier changes are not listed."
                self._notify(Finding("shallow-clone", "warning", message, "Run git fetch --unshallow."))
                continue
            fork = fork or (commit.sha if len(commit.parents) > 1 else None)
            after = self._at(commit.sha, {}) if fork else state
            unchanged = {} if fork else _untouched(after, touch)
            befores = {parent: self._before(commit, parent, after, unchanged) for parent in commit.parents}
            yield from self._compare(commit, after, befores)

            needed = {path for one in befores.values() for path in one.files}
            if fork and not (needed := needed | {*after.files, *self._names}) <= watched:
                log.watch(watched := watched | needed, fork)
            elif not fork and befores:
                state = befores[commit.parents[0]]
                self._names = [state.path]
                if not needed <= watched:
                    log.watch(watched := needed, commit.parents[0])

    def _at(self, sha: str, unchanged: Files) -> Snapshot:
        snapshots = (self._reader.read(sha, name, unchanged) for name in self._names)
        return next((one for one in snapshots if one.exists), Snapshot(self._names[0], {self._names[0]: None}))

    def _before(self, commit: Commit, parent: str, after: Snapshot, unchanged: Files) -> Snapshot:
        before, name = self._at(parent, unchanged), after.path
        while after.exists and not before.exists:
            creator = commit
            if len(commit.parents) > 1:  # another branch renamed it, or made it
                creator = [commit, *commits_touching(self._repository, [name], commit.sha, parent)][-1]
            if (earlier := creator.parents and earlier_name(self._repository, creator, name)) in (
                None,
                (),
                *self._names,
            ):
                break
            self._names.append(name := str(earlier))
            before = self._at(parent, unchanged)
        return before

    def _compare(self, commit: Commit, after: Snapshot, befores: Mapping[str, Snapshot]) -> Iterator[RevisionDiff]:
        """A revision that does not parse is passed over, and what it changed counts for the one that mends it."""
        newer = [(commit, after)]
        if after.fault:
            message = f"{commit.sha[:10]} is passed over, since it does not parse. {after.fault}"
            self._notify(Finding("unreadable-revision", "note", message, None, after.path))
            newer = self._waiting.pop(frozenset(after.files.items()), [])
        readable: dict[str | None, Snapshot] = {sha: one for sha, one in befores.items() if not one.fault}
        if befores and not readable:
            self._waiting[frozenset(befores[commit.parents[0]].files.items())] += newer
            return
        undone = self._weigh_merge(commit, after, befores) if len(readable) > 1 and not after.fault else set()
        (sha, before), *others = readable.items() or [(None, Snapshot(after.path, {}))]
        for one, snapshot in newer:
            differences = compare(before.values, snapshot.values, self._keys)
            kept = [
                difference
                for difference in self._known(differences, before, snapshot)
                if (one.sha, difference.key) not in self._overruled
                and (difference.key in undone or not _came_from(difference, [other for _, other in others]))
            ]
            yield RevisionDiff(one, sha, before, snapshot, tuple(kept))

    def _known(self, differences: list[Difference], before: Snapshot, after: Snapshot) -> list[Difference]:
        """Where only one side lacks a base, that base's keys are unknown there, and not absent."""
        if bool(before.missing_base) == bool(after.missing_base) or not (before.exists and after.exists):
            return differences
        whole, partial = (after, before) if before.missing_base else (before, after)
        message = f"In some revisions the base {partial.missing_base} is missing, so its values are not compared there."
        self._notify(Finding("missing-base", "note", message, None, partial.path))
        return [
            one
            for one in differences
            if (one.before and one.after) or getattr(one.before or one.after, "origin").file == whole.path  # noqa: B009
        ]

    def _weigh_merge(self, merge: Commit, merged: Snapshot, parents: Mapping[str, Snapshot]) -> set[str]:
        """Returns the keys whose change on the main line it undoes. A branch's changes that it drops are noted."""
        undone: set[str] = set()
        for (loser, lost), (winner, won) in permutations(parents.items(), 2):
            keys = {
                key: setting
                for key, setting in lost.values.items()
                if key in merged.values
                and not alike(setting, merged.values[key])
                and alike(won.values.get(key), merged.values[key])
            }
            files = {setting.origin.file or lost.path for setting in keys.values()}
            if not keys or (fork := self._repository.fork_point(loser, winner, files)) is None:
                continue
            base = self._at(fork, {})
            changed = {key for key, setting in keys.items() if base.exists and not alike(base.values.get(key), setting)}
            if loser == merge.parents[0]:
                undone |= changed
            elif changed:
                commits = commits_touching(self._repository, files, loser, winner)
                self._overruled |= {(commit.sha, key) for commit in commits for key in changed}
        return undone


def _untouched(snapshot: Snapshot, touch: Touch) -> Files:
    return {path: content for path, content in snapshot.files.items() if path not in touch.paths}


def _came_from(difference: Difference, other_parents: Sequence[Snapshot]) -> bool:
    """A merge only brings such a change, which is listed at the commit that made it."""
    found = [other.values.get(difference.key) for other in other_parents]
    if difference.kind in ("key_renamed", "key_moved"):
        return any(found)
    return any(alike(setting, difference.after) for setting in found)
