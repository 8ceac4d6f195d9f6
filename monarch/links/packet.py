"""What gateways send each other."""

import struct
from typing import NamedTuple

HELLO = b"hello"
"""A whole packet, which a worker answers with JSON. Every version must, so that a mismatch can be named."""

# Between the ends of a link.
DATA, ASK, TELL = range(3)
# Between a dial and the worker that it has reached. OPEN is the first PING from a home, and GONE ends a host.
OPEN, PING, PONG, GONE = range(3, 7)

_HEADER = struct.Struct("!B8s8sQQII")


class Counts(NamedTuple):
    """The state of a link's end. See `Link`."""

    number: int = 0
    taken: int = 0
    round: int = 0
    missed_in: int = 0


class Packet(NamedTuple):
    kind: int
    source: str
    target: str
    counts: Counts
    data: memoryview


def pack(kind: int, source: str, target: str, counts: Counts = Counts(), data: bytes = b"") -> bytes:  # noqa: B008
    return _HEADER.pack(kind, source.encode(), target.encode(), *counts) + data


def unpack(frame: bytes) -> Packet:
    kind, source, target, *counts = _HEADER.unpack_from(frame)
    return Packet(kind, source.decode(), target.decode(), Counts(*counts), memoryview(frame)[_HEADER.size :])
