"""The name that a file had before the commit that seems to create it. A copy has none."""

import difflib
import posixpath
from collections import Counter

from steadyrl.audit.configs.documents import SUFFIXES
from steadyrl.audit.configs.source import size_limit_bytes
from steadyrl.audit.history.repository import Commit, Repository

MIN_SIMILARITY = 0.5  # as in git
MAX_CANDIDATES = 10  # each costs a request


def earlier_name(repository: Repository, commit: Commit, path: str) -> str | None:
    changes = repository.changed_files(commit)
    if renamed := next((change.previous_path for change in changes if change.path == path), None):
        return renamed
    stem, suffix = posixpath.splitext(path)
    removed = [change.path for change in changes if change.status == "removed"]
    if suffix in SUFFIXES and (
        rewritten := next((stem + other for other in SUFFIXES if stem + other in removed), None)
    ):
        return rewritten  # the same settings in another format

    # Gitea shows a rename as a removal and an addition.
    limit, kindred = size_limit_bytes(path), [name for name in removed if name.endswith(suffix)]
    candidates = difflib.get_close_matches(path, kindred, n=MAX_CANDIDATES, cutoff=0)
    content = repository.read(commit.sha, path, limit) if candidates else None
    scores = {name: _similarity(repository.read(commit.parents[0], name, limit), content) for name in candidates}
    return max((name for name in scores if scores[name] >= MIN_SIMILARITY), key=scores.__getitem__, default=None)


def _similarity(one: bytes | None, other: bytes | None) -> float:
    if not (one and other):
        return 0
    shared = Counter(one.splitlines()) & Counter(other.splitlines())
    return sum((len(line) + 1) * count for line, count in shared.items()) / max(len(one), len(other))
