"""Moving payloads between processes: small ones inside the message, large ones through shared memory.

The sender copies a large payload into a segment, an anonymous file that needs no room in /dev/shm and
vanishes with the process. Each receiver copies it out into ordinary memory and sends `Release`, and the
segment is then reused. Receivers never keep it mapped: a mapped tensor cannot be resized, and would see the
next message.
"""

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from monarch.runtime import addresses, memory, room
from monarch.runtime.messages import Wire
from monarch.runtime.serialize import Payload, dump_error
from monarch.runtime.tensors import Span

SHARED_FROM = 256 << 10
_MOST_SEGMENTS = 32
_IDLE_SECONDS = 5.0
_MOST_VIEWS_A_CALL = 1024  # IOV_MAX
CAN_SHARE = hasattr(memory.libc, "memfd_create")


class Segment:
    def __init__(self, size: int) -> None:
        self.descriptor = memory.anonymous_file("monarch")
        os.ftruncate(self.descriptor, size)
        self.inode = os.fstat(self.descriptor).st_ino
        self.pages = mmap.mmap(self.descriptor, size)
        self.readers: list[str] = []
        self.idle_since = 0.0
        self._is_new = True

    def write(self, parts: Sequence[memoryview]) -> None:
        if self._is_new:  # Filling new pages through the mapping takes twice as long, in page faults.
            self._is_new = False
            _move(os.pwritev, self.descriptor, parts)
            return
        offset = 0
        for part in parts:
            self.pages[offset : offset + len(part)] = part
            offset += len(part)

    def close(self) -> None:
        self.pages.close()
        os.close(self.descriptor)


class SegmentPool:
    """The segments of one sending process."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._segments: dict[int, Segment] = {}
        self._changed = threading.Condition()

    @property
    def is_empty(self) -> bool:
        return not self._segments

    def pack(self, payload: Payload, receivers: Sequence[str]) -> Wire:
        """Copy a payload, so that later changes to the value do not reach the receivers."""
        buffers = [memoryview(payload.stream), *payload.buffers]
        parts = [buffer.view() if isinstance(buffer, Span) else buffer for buffer in buffers]
        sizes = [len(part) for part in parts]
        starts = [buffer.start if isinstance(buffer, Span) else None for buffer in buffers]
        if (total := sum(sizes)) >= room.CHECKED_FROM:
            self._require_room(total, receivers)
        segment = self._reserve_if_worthwhile(total, receivers)
        if segment is None:
            return sizes, starts, [bytes(part) for part in parts]
        try:
            segment.write(parts)
        except BaseException:
            for receiver in receivers:
                self.release(receiver, segment.inode)
            raise
        return sizes, starts, self.source_for(segment)

    def source_for(self, segment: Segment) -> tuple[str, int, int, int]:
        """How a receiver finds a segment, and whom it tells when it has read it."""
        return self._address, os.getpid(), segment.descriptor, segment.inode

    def release(self, reader: str, inode: int | None = None) -> None:
        """Note that a process has read one segment once, or that it will read none again."""
        with self._changed:
            for segment in self._segments.values():
                if reader in segment.readers and inode in (None, segment.inode):
                    segment.readers.remove(reader)
                    while inode is None and reader in segment.readers:  # It holds several procs of a local mesh.
                        segment.readers.remove(reader)
                    segment.idle_since = time.monotonic()
            self._changed.notify_all()

    def trim(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Give back the memory of segments that are no longer being reused."""
        with self._changed:
            self._trim(idle_seconds)

    def wait_until_read(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not any(each.readers for each in self._segments.values()), timeout)

    def reserve(self, size: int, receivers: Sequence[str]) -> Segment:
        with self._changed:
            if (segment := self._smallest_idle(size)) is None:
                self._trim(idle_seconds=0)
                # Pages cost nothing until they are written, and the next message may be a little larger.
                segment = Segment(size + size // 4)
                self._segments[segment.inode] = segment
            segment.readers.extend(receivers)
            return segment

    def _require_room(self, size: int, receivers: Sequence[str]) -> None:
        """For a segment, and for the copy of each receiver on this host."""
        with self._changed:
            has_segment = self._smallest_idle(size) is not None
        copies = list(map(addresses.site_of, receivers)).count(addresses.site_of(self._address))
        room.require_for_message(size, copies + (not has_segment))

    def _reserve_if_worthwhile(self, size: int, receivers: Sequence[str]) -> Segment | None:
        if size < SHARED_FROM or not CAN_SHARE or not receivers:
            return None
        with self._changed:
            is_full = sum(bool(each.readers) for each in self._segments.values()) >= _MOST_SEGMENTS
            return None if is_full else self.reserve(size, receivers)

    def _smallest_idle(self, size: int) -> Segment | None:
        fitting = [each for each in self._segments.values() if not each.readers and len(each.pages) >= size]
        return min(fitting, key=lambda each: len(each.pages), default=None)

    def _trim(self, idle_seconds: float) -> None:
        for segment in list(self._segments.values()):
            if not segment.readers and time.monotonic() - segment.idle_since >= idle_seconds:
                self._segments.pop(segment.inode).close()


def segment_of(wire: Wire) -> tuple[str, int] | None:
    """The sender to release, and the segment, if the payload is in shared memory."""
    if isinstance(wire, bytes) or isinstance(wire[2], list):
        return None
    return wire[2][0], wire[2][3]


def unreadable(error: Exception) -> Payload:
    """In place of a payload that could not be copied. Loading it raises."""
    return dump_error(OSError(f"a message's data could not be received: {error}"))


def unpack(wire: Wire) -> Payload:
    if isinstance(wire, bytes):
        return Payload(wire)
    sizes, starts, source = wire
    if (total := sum(sizes)) >= room.CHECKED_FROM:
        room.require_for_message(total, 1)
    buffers = [
        memory.allocate(size) if start is None else Span.allocate(start, size)
        for size, start in zip(sizes, starts, strict=True)
    ]
    views = [buffer.view() if isinstance(buffer, Span) else buffer for buffer in buffers]
    if isinstance(source, list):
        for view, data in zip(views, source, strict=True):
            view[:] = data
    else:
        with open_segment(*source[1:]) as descriptor:
            _move(os.preadv, descriptor, views)
    return Payload(views[0], buffers[1:])


@contextlib.contextmanager
def open_segment(pid: int, number: int, inode: int) -> Iterator[int]:
    descriptor = os.open(f"/proc/{pid}/fd/{number}", os.O_RDONLY | os.O_NONBLOCK)
    try:
        if os.fstat(descriptor).st_ino != inode:
            raise FileNotFoundError(f"process {pid} no longer holds the message")
        yield descriptor
    finally:
        os.close(descriptor)


def _move(call: Callable[[int, list[memoryview], int], int], descriptor: int, views: Sequence[memoryview]) -> None:
    """Read or write the views whole, from the start of a file. One call moves 2 GiB at most."""
    left, at, offset = [view for view in views if view], 0, 0
    while at < len(left):
        if not (count := call(descriptor, left[at : at + _MOST_VIEWS_A_CALL], offset)):
            raise EOFError("the shared memory ended before the message did")
        offset += count
        while count and count >= len(left[at]):
            count -= len(left[at])
            at += 1
        if count:
            left[at] = left[at][count:]
