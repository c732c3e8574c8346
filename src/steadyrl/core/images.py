"""An image as it travels from data or an environment to the model: still encoded, and known by its content."""

import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from steadyrl.core.errors import RunError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 256_000_000
MAX_PIXELS = 100_000_000
# Pillow reads some other formats by running a program, such as Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


@dataclass(frozen=True)
class ImageRef:
    digest: str
    width: int
    height: int
    format: str
    source: bytes | Path = field(compare=False, repr=False)  # a file stays on disk until it is needed

    @classmethod
    def checked(cls, source: bytes | Path) -> Self:
        """Decodes the whole image once. A ValueError completes the sentence "The image ..."."""
        content = _content(source)
        image = _decode(content)
        return cls(_digest(content), image.width, image.height, str(image.format), source)

    def content(self) -> bytes:
        try:
            content = _content(self.source)
            if _digest(content) != self.digest:
                raise ValueError("has changed since it was checked")
        except ValueError as error:
            raise RunError(f"The image {self.source!s} {error}. Restore it.") from None
        return content

    def open(self) -> "Image":
        """In RGB, the right way up, and on white where it was transparent."""
        return _decode(self.content())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _content(source: bytes | Path) -> bytes:
    if isinstance(source, bytes):
        return source
    if not os.path.isfile(source):  # noqa: PTH113 - never raises on an odd name
        raise ValueError("does not exist")
    try:
        if source.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"is over the limit of {MAX_FILE_BYTES:,} bytes")
        return source.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None


def _decode(content: bytes) -> "Image":
    from PIL import Image, ImageOps

    Image.init()
    with _decoding():
        opened = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
    if opened.width * opened.height > MAX_PIXELS:
        raise ValueError(f"is over the limit of {MAX_PIXELS:,} pixels")
    with _decoding():
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # a plain conversion would turn all but the darkest 256 levels white
            image = image.convert("I").point(lambda level: level / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    image.format = opened.format
    return image


@contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    warnings.filterwarnings("ignore", module=r"PIL\.")  # threads decode too, so catch_warnings would not be safe
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"is over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(f"is damaged ({first_line(error)})") from None
