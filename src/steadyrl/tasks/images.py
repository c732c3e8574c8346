"""Makes an ImageRef of a path, bytes, a data URI, a dataset's cell, a PIL image or an array."""

import base64
import binascii
import io
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from steadyrl.core.images import MAX_PIXELS, ImageRef
from steadyrl.core.text import excerpt

MAX_IMAGES_PER_ROW = 256


def to_image_ref(value: Any, folder: Path | None = None) -> ImageRef:
    """A ValueError names the image and its fault. Relative paths start from `folder`."""
    if isinstance(value, ImageRef):
        return value
    if isinstance(value, Mapping) and (inner := value.get("bytes") or value.get("path") or value.get("url")):
        value = inner
    named = ""
    try:
        if isinstance(value, str) and value.startswith("data:"):
            return ImageRef.checked(_from_data_uri(value))
        if isinstance(value, str) and value.lower().startswith(("http://", "https://")):
            raise ValueError("is a web address, and nothing is downloaded")
        if isinstance(value, str) and value.startswith(("iVBORw0KGgo", "/9j/")):
            return ImageRef.checked(_from_data_uri(f",{value}"))  # bare base64, of a PNG or a JPEG
        if isinstance(value, str | PurePath):
            path = _located(str(value).strip().removeprefix("file://"), folder or Path.cwd())
            named = f" {path}" if len(str(path)) < 500 else f" {excerpt(value)}"
            return ImageRef.checked(path)
        return ImageRef.checked(bytes(value) if isinstance(value, bytes | bytearray | memoryview) else _as_png(value))
    except ValueError as error:
        raise ValueError(f"the image{named} {error}") from None


def _located(name: str, folder: Path) -> Path:
    """A table made on Windows separates folders with backslashes."""
    path = folder / (Path.home() / name[2:] if name.startswith("~/") else name)
    return folder / name.replace("\\", "/") if "\\" in name and len(name) < 255 and not path.exists() else path


def _from_data_uri(uri: str) -> bytes:
    try:
        return base64.b64decode(uri.partition(",")[2])
    except binascii.Error:
        raise ValueError("is a data URI that is not valid base64") from None


def _as_png(value: Any) -> bytes:
    from PIL import Image, ImageOps

    if not isinstance(value, Image.Image):
        if str(getattr(value, "dtype", None)) != "uint8":
            kind = getattr(value, "dtype", type(value).__name__)
            raise ValueError(f"is of type {kind}, not a path, bytes, a PIL image or an array of uint8")
        try:
            value = Image.fromarray(value)
        except (TypeError, ValueError):
            raise ValueError(f"is an array of shape {value.shape}, not height x width x 3") from None
    if value.width * value.height > MAX_PIXELS:
        raise ValueError(f"is over the limit of {MAX_PIXELS:,} pixels")
    try:
        upright = ImageOps.exif_transpose(value)
        if upright.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
            upright = upright.convert("RGB")
        upright.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    except (OSError, ValueError, SyntaxError) as error:  # PIL reads a file only now
        raise ValueError(f"is damaged ({error})") from None
    return buffer.getvalue()
