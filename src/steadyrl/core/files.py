"""Writes that survive a kill or a full disk: a reader finds the old content or the new, never a part."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

PARTIAL = ".partial"  # the suffix of anything half written or half removed; such a file is never read


def to_json(value: Any, indent: int | None = None, ascii_only: bool = False) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    text = json.dumps(_finite(value), indent=indent, ensure_ascii=ascii_only, default=str)
    return text.encode(errors="backslashreplace").decode()


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value


def file_checksum(path: Path) -> str:
    """Of all of its bytes, by a hash that keeps up with a fast disk."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hidden(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}{PARTIAL}")


def write_atomically(path: Path, text: str) -> None:
    draft = _hidden(path, "new")
    draft.unlink(missing_ok=True)  # in a clone, it could be someone's link
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)


def link_atomically(path: Path, target: Path) -> None:
    draft = _hidden(path, "new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target.relative_to(path.parent), target_is_directory=True)
    if path.is_dir() and not path.is_symlink():  # a copy that followed links has made a folder of it
        remove_folder(path)
    draft.replace(path)


@contextmanager
def folder_written_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the name `path` once the block has filled it."""
    draft = _hidden(path, "new")
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        remove_folder(path)
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path.rename(_hidden(path, "old")))


def remove_leftovers(folder: Path) -> None:
    for leftover in folder.glob(f".*{PARTIAL}"):
        if leftover.is_dir() and not leftover.is_symlink():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()
