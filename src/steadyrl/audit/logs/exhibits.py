"""A steadyrl run's best and worst episodes, with their screenshots."""

import base64
import heapq
import io
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.errors import RunError
from steadyrl.core.images import ImageRef
from steadyrl.core.text import printable, without_secrets

COUNT = 3
MAX_FILES = 60  # spread over the run
MAX_CHARACTERS, MAX_TURNS, MAX_IMAGES, IMAGE_EDGE_PIXELS = 6000, 30, 4, 640


@dataclass(frozen=True)
class ShownTurn:
    images: tuple[str, ...]  # as data: addresses
    reply: str
    observation: str


@dataclass(frozen=True)
class Exhibit:
    step: int
    reward: float
    outcome: str
    prompt: str
    turns: tuple[ShownTurn, ...]


def best_and_worst(run_folder: Path) -> tuple[list[Exhibit], list[Exhibit]]:
    """Among equal rewards, one whose screenshots were kept, and then the latest."""
    folder = run_folder / "episodes"
    files = sorted(folder.glob("step-*.jsonl"), reverse=True)
    heaps: dict[int, list[tuple[float, bool, int, int, dict[str, Any]]]] = {1: [], -1: []}
    for number, episode in enumerate(one for file in files[:: len(files) // MAX_FILES + 1] for one in _episodes(file)):
        has_images = any((folder / name).is_file() for turn in episode["turns"][:1] for name in turn.get("images", ()))
        for sign, heap in heaps.items():
            push = heapq.heappush if len(heap) < COUNT else heapq.heappushpop
            push(heap, (sign * episode["reward"], has_images, episode["step"], -number, episode))
    best, worst = ([_exhibit(entry[-1], folder) for entry in sorted(heap, reverse=True)] for heap in heaps.values())
    return best, worst


def _episodes(file: Path) -> Iterator[dict[str, Any]]:
    with suppress(OSError), file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError, KeyError):  # a torn line, or an episode without a reward
                episode = json.loads(line)
                if math.isfinite(episode["reward"]) and episode["turns"] and isinstance(episode["step"], int):
                    yield episode


def _exhibit(episode: dict[str, Any], folder: Path) -> Exhibit:
    play = episode.get("play") or {}
    exchanges = play.get("exchanges") or [{"reply": episode.get("completion")}]
    turns, seen = [], list[str]()
    for turn, exchange in list(zip(episode["turns"], exchanges, strict=False))[:MAX_TURNS]:
        names = turn.get("images", [])
        new = (
            names[len(seen) :] if names[: len(seen)] == seen and names != seen else names
        )  # a transcript keeps the old
        images = tuple(filter(None, (_embedded(folder / name) for name in new[:MAX_IMAGES])))
        turns.append(ShownTurn(images, _text(exchange.get("reply")), _text(exchange.get("observation"))))
        seen = names
    outcome = _text(play.get("ending") or episode.get("outcome"))
    return Exhibit(episode["step"], episode["reward"], outcome, _text(episode.get("prompt")), tuple(turns))


def _text(value: Any) -> str:
    text = str(value or "")
    if len(text) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - MAX_CHARACTERS:,} characters are left out]\n{text[-half:]}"
    return printable(without_secrets(text))


def _embedded(path: Path) -> str | None:
    """Drawn anew, so that the page holds pixels and nothing else of the file."""
    try:
        image = ImageRef.checked(path).open()
    except (ValueError, RunError):  # not kept
        return None
    image.thumbnail((IMAGE_EDGE_PIXELS, IMAGE_EDGE_PIXELS))
    image.save(content := io.BytesIO(), "WEBP", quality=85)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()
