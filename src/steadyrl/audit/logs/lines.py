"""A log's text, a block at a time: compressed or not, in any Unicode encoding, without colour codes."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from steadyrl.core.errors import InputError

BLOCK_BYTES = 1 << 20
MAX_LINE_CHARACTERS = 2_000_000  # of a longer one, only the end is read
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def byte_blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            with suppress(EOFError):  # a compressed log that is cut off
                while block := stream.read1(BLOCK_BYTES):
                    yield block
    except (OSError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.") from None


def text_blocks(blocks: Iterator[bytes]) -> Iterator[str]:
    decoder = None
    for block in blocks:
        if decoder is None:  # PowerShell redirects to UTF-16
            wide = "utf-32" if block.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else "utf-16"
            is_wide = wide == "utf-32" or block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            decoder = codecs.getincrementaldecoder(wide if is_wide else "utf-8-sig")("replace")
        yield decoder.decode(block)


def lines(texts: Iterator[str], may_be_cut: bool = True) -> Iterator[str]:
    """Those that are not empty. A number at the very end may have lost digits, so it is dropped."""
    rest = ""
    for text in texts:
        whole, _, rest = (rest[-MAX_LINE_CHARACTERS:] + text).replace("\r", "\n").rpartition("\n")
        yield from filter(None, _ESCAPES.sub("", whole).split("\n"))
    if rest := _ESCAPES.sub("", rest):
        yield rest.rstrip("0123456789.e+-") if may_be_cut else rest
