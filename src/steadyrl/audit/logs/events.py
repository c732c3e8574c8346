"""The scalars in TensorBoard's event files. Its own reader takes minutes for a large file, and needs its package."""

import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from steadyrl.audit.logs.dumps import dotted
from steadyrl.audit.logs.names import meaning_of
from steadyrl.audit.logs.recorder import Recorder
from steadyrl.audit.logs.run import Provenance

MAX_RECORD_BYTES = 100_000_000
_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4
_LENGTH, _FLOAT = struct.Struct("<Q").unpack_from, struct.Struct("<f").unpack_from
# Nearly every record is this: a time, a step, and one short tag with its value.
_PLAIN = re.compile(rb"\t.{8}\x10([\x80-\xff]{0,7}[\x00-\x7f])\*[\x00-\x7f]\n.\n.([ -~]+)\x15(.{4})", re.DOTALL)


def is_an_event_file(head: bytes) -> bool:
    return b"brain.Event:" in head[:100]


def read_events(blocks: Iterator[bytes], recorder: Recorder) -> None:
    keys: dict[bytes, str] = {}  # empty for a tag that means nothing here
    step, row = b"\0", list[tuple[str, float]]()
    for record in _records(blocks, recorder):
        if plain := _PLAIN.fullmatch(record):
            its_step, tag, value = plain.groups()
            if (key := keys.get(tag)) is None:
                key = keys[tag] = tag.decode() * bool(meaning_of(tag.decode()))
            if key and its_step != step:
                recorder.add(_varint(step, 0)[0], row)
                step, row = its_step, []
            if key:
                row.append((key, _FLOAT(value)[0]))
        else:
            recorder.add(_varint(step, 0)[0], row)
            row = []
            with suppress(LookupError, ValueError, TypeError, AttributeError, RecursionError, struct.error):
                _read_event(record, recorder)
    recorder.add(_varint(step, 0)[0], row)


def _records(blocks: Iterator[bytes], recorder: Recorder) -> Iterator[bytes]:
    """Up to a last one that may be cut off."""
    data, at = b"", 0
    for block in blocks:
        data, at = data[at:] + block, 0
        size = len(data)
        while (start := at + _HEADER_BYTES) <= size:
            if (length := _LENGTH(data, at)[0]) > MAX_RECORD_BYTES:
                recorder.remark("cut-off", "An event file is damaged, so only the steps before that are read.")
                return
            if (end := start + length) + _CHECKSUM_BYTES > size:
                break
            at = end + _CHECKSUM_BYTES
            yield data[start:end]


def _read_event(record: bytes, recorder: Recorder) -> None:
    """The numbers are those of the fields in tensorboard's event.proto, summary.proto and tensor.proto."""
    event = dict(_fields(record))
    for value in (dict(_fields(content)) for number, content in _fields(event.get(5, b"")) if number == 1):
        tag = value.get(1, b"").decode(errors="replace")
        if tag == "args/text_summary":  # transformers writes its arguments
            recorder.announce(Provenance(settings=dotted(json.loads(dict(_fields(value[8]))[8]))))
        elif meaning_of(tag):
            tensor = dict(_fields(value.get(8, b"")))
            content: Any = value.get(2) or tensor.get(5) or tensor.get(6) or tensor.get(4)
            recorder.add(int(event.get(2, 0)), [(tag, struct.unpack("<d" if tensor.get(1) == 2 else "<f", content)[0])])


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(message):
        label, at = _varint(message, at)
        size, at = _varint(message, at) if label & 7 in (0, 2) else (8 if label & 7 == 1 else 4, at)
        yield label >> 3, size if label & 7 == 0 else message[at : at + size]
        at += size * (label & 7 != 0)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * shift
        if byte < 128:
            return number, at + shift + 1
    raise ValueError
