"""Finds a model's config.json on this machine, with no network and no transformers."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steadyrl.audit.configs.documents import parse_document
from steadyrl.audit.configs.source import Disk, joined, read_text
from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Lora, Model
from steadyrl.core.shape import Shape, first_size, text_part


def find_config(model: Model, folders: Iterable[str], stem: str = "config") -> Path | None:
    paths = (folder / f"{stem}.json" for folder in _candidates(model, folders))
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def read_adapter(model: Model, folders: Iterable[str]) -> Lora | None:
    """The rank and options of a saved adapter, if it is on this machine."""
    config = find_config(model.model_copy(update={"name": model.adapter, "revision": None}), folders, "adapter_config")
    saved = parse_document(read_text(Disk(), str(config)), str(config)).value if config else None
    if not (isinstance(saved, dict) and first_size(saved.get, "r")):
        return None
    return Lora(rank=saved["r"], options={"modules_to_save": saved.get("modules_to_save")})


def _candidates(model: Model, folders: Iterable[str]) -> Iterator[Path]:
    name = os.path.expanduser(model.name)  # noqa: PTH111 - never raises on an odd name
    yield from (Path(joined(folder, name)) for folder in folders)
    revision = model.revision or "main"
    if re.fullmatch(r"[\w.-]{1,96}(/[\w.-]{1,96})?", name) and re.fullmatch(r"[\w/-][\w./-]{0,99}", revision):
        home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
        hub = Path(os.getenv("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
        cached = hub / f"models--{name.replace('/', '--')}"
        commit = (Disk().read(str(cached / "refs" / revision), 100) or revision.encode()).decode(errors="replace")
        yield cached / "snapshots" / commit.strip()


def read_config(path: Path) -> dict[str, Any]:
    config = parse_document(read_text(Disk(), str(path)), str(path)).value
    if not (isinstance(config, dict) and (shape := Shape.read(text_part(config).get)).width and shape.vocabulary):
        raise InputError(f"{path} lacks hidden_size or vocab_size as a whole number. Give the model's own config.json.")
    return config
