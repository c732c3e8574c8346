"""Finds a model's config.json on this machine, with no network and no transformers."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steadyrl.audit.configs.documents import parse_document
from steadyrl.audit.configs.source import Disk, joined, read_text
from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Model
from steadyrl.core.shape import Shape, text_part


def find_config(model: Model, folders: Iterable[str]) -> Path | None:
    return next((path for path in _candidates(model, folders) if os.path.isfile(path)), None)  # noqa: PTH113


def _candidates(model: Model, folders: Iterable[str]) -> Iterator[Path]:
    name = os.path.expanduser(model.name)  # noqa: PTH111 - never raises on an odd name
    yield from (Path(joined(folder, name), "config.json") for folder in folders)
    revision = model.revision or "main"
    if re.fullmatch(r"[\w.-]{1,96}(/[\w.-]{1,96})?", name) and re.fullmatch(r"[\w/-][\w./-]{0,99}", revision):
        home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
        hub = Path(os.getenv("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
        cached = hub / f"models--{name.replace('/', '--')}"
        commit = (Disk().read(str(cached / "refs" / revision), 100) or revision.encode()).decode(errors="replace")
        yield cached / "snapshots" / commit.strip() / "config.json"


def read_config(path: Path) -> dict[str, Any]:
    config = parse_document(read_text(Disk(), str(path)), str(path)).value
    if not (isinstance(config, dict) and (shape := Shape.read(text_part(config).get)).width and shape.vocabulary):
        raise InputError(f"{path} lacks hidden_size or vocab_size as a whole number. Give the model's own config.json.")
    return config
