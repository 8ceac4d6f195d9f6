"""How a proc tells its agent who wrote something: by a tag in the same pipe, which keeps all output in order.

A tag and its data are one atomic write. Bytes with no tag are the running cell's, if there is one.
"""

import logging
import select
import struct
from collections.abc import Iterator
from typing import NamedTuple

from monarch.logs.format import STDERR, STDOUT

BEGIN_CELL = 255
"""In place of a stream."""
PLAIN_LEVELS = {STDOUT: logging.INFO, STDERR: logging.WARNING}
"""Of output that is not a `logging` record."""

_MAGIC = b"\x00\x1e\xffmonarch\xff"
_HEADER = struct.Struct("<BBIBH")
_LONGEST_ORIGIN = 200


class Tag(NamedTuple):
    stream: int
    level: int
    cell: int
    origin: str


def wrap(tag: Tag, data: bytes) -> Iterator[bytes]:
    origin, level = tag.origin.encode(errors="replace")[:_LONGEST_ORIGIN], min(max(tag.level, 0), 255)
    room = select.PIPE_BUF - len(_MAGIC) - _HEADER.size - len(origin)
    for start in range(0, len(data) or 1, room):
        part = data[start : start + room]
        yield _MAGIC + _HEADER.pack(tag.stream, level, tag.cell, len(origin), len(part)) + origin + part


def unwrap(data: bytes) -> list[tuple[Tag | None, bytes]]:
    """What one read of a pipe holds. Neighbours with the same tag are joined."""
    runs: list[tuple[tuple[int, int, int, bytes] | None, list[bytes]]] = []
    position = 0
    while 0 <= (found := data.find(_MAGIC, position)) <= len(data) - len(_MAGIC) - _HEADER.size:
        if found > position:
            runs.append((None, [data[position:found]]))
        stream, level, cell, origin_size, size = _HEADER.unpack_from(data, found + len(_MAGIC))
        start = found + len(_MAGIC) + _HEADER.size + origin_size
        key, position = (stream, level, cell, data[start - origin_size : start]), start + size
        if not runs or runs[-1][0] != key:
            runs.append((key, []))
        runs[-1][1].append(data[start:position])
    if position < len(data):
        runs.append((None, [data[position:]]))
    return [(key and Tag(*key[:3], key[3].decode(errors="ignore")), b"".join(parts)) for key, parts in runs]
