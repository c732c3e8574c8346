"""Replies kept on disk: for good if they were asked for by a sha, and else until their ETag changes."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Reply:
    url: str  # after any redirects
    content: bytes
    next_url: str | None = None
    etag: str | None = None


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "steadyrl", "github")  # noqa: PTH111


class Cache:
    """A damaged entry counts as absent, and a folder that cannot be written only makes it slower."""

    def __init__(self, folder: Path, token: str | None) -> None:
        self._folder, self._token = folder, token

    def get(self, request: str) -> Reply | None:
        with suppress(OSError, ValueError, TypeError, KeyError):
            header, _, content = self._path(request).read_bytes().partition(b"\n")
            facts = json.loads(header)
            if facts["digest"] == _digest(content):
                return Reply(facts["url"], content, facts["next_url"], facts["etag"])
        return None

    def put(self, request: str, reply: Reply) -> None:
        facts = {"url": reply.url, "next_url": reply.next_url, "etag": reply.etag, "digest": _digest(reply.content)}
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(json.dumps(facts).encode() + b"\n" + reply.content)
            Path(file.name).replace(self._path(request))

    def _path(self, request: str) -> Path:
        """What one token may see is never shown to another."""
        return self._folder / _digest(json.dumps([FORMAT_VERSION, self._token, request]).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
