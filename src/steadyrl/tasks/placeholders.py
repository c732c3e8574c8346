"""Finds a row's images, and gives each its place in the messages."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from steadyrl.core.images import ImageRef
from steadyrl.core.text import counted
from steadyrl.tasks.cells import structured
from steadyrl.tasks.images import MAX_IMAGES_PER_ROW, to_image_ref

MARKER = "<image>"  # as EasyR1, verl and LLaVA write an image's place in text
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".avif")
IMAGE_TYPES = ("image", "image_url")


def inline_image(part: Mapping[str, Any]) -> Any:
    """What an image part holds itself; None for a bare placeholder."""
    return next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)


def listed(cell: Any) -> list[Any]:
    """The images in one cell, which may hold none, one or several."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = structured(cell)
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if not _is_blank(item)]


def _is_blank(item: Any) -> bool:
    if isinstance(item, float):
        return math.isnan(item)  # pandas writes None so
    return not item.strip() if isinstance(item, str) else isinstance(item, int | dict | None) and not item


def looks_like_an_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("data:image") or value.lower().endswith(_SUFFIXES)
    return (
        isinstance(value, bytes | PurePath)
        or hasattr(value, "getpixel")
        or hasattr(value, "dtype")
        or _is_a_cell(value)
    )


def _is_a_cell(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def load_images(values: Sequence[Any], folder: Path) -> tuple[ImageRef, ...]:
    if len(values) > MAX_IMAGES_PER_ROW:
        raise ValueError(f"the row has {len(values):,} images, over the limit of {MAX_IMAGES_PER_ROW}. Remove some.")
    try:
        return tuple(to_image_ref(value, folder) for value in values)
    except ValueError as error:
        fix = "Mend it, or set data.image_folder" if str(error).endswith("exist") else "Replace it, or remove the row"
        raise ValueError(f"{error}. {fix}.") from None


def place_images(messages: list[dict[str, Any]], slots: list[Any], given: list[Any]) -> list[Any]:
    """Turn the markers in `messages` into placeholder parts, and return an image for each, in order.

    `slots` has an entry for each marker: the image that came with it, or None for the next of those `given`.
    Without any open slot, the given images go at the start of the first user message.
    """
    if given and not slots:
        if (first := next((message for message in messages if message["role"] == "user"), None)) is None:
            raise ValueError("the row has images, and no user message to show them in. Add one.")
        first["content"], slots = MARKER * len(given) + first["content"], [None] * len(given)
    if (open_slots := sum(slot is None for slot in slots)) != len(given):
        raise ValueError(
            f"the prompt has {counted(open_slots, 'image placeholder')}, and the row has "
            f"{counted(len(given), 'image')}. Make them equal, or name the right column in data.image_column."
        )
    for message in messages:
        if MARKER in message["content"]:
            texts = message["content"].split(MARKER)
            parts = (part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text}))
            message["content"] = [part for part in parts if part.get("text") != ""][1:]
    remaining = iter(given)
    return [next(remaining) if slot is None else slot for slot in slots]
