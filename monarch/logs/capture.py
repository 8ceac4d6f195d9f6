"""Capturing output at the descriptors, so that C code and child processes are heard too.

The agent reads the pipes. A reader inside the proc would deadlock when native code fills one while it holds
the GIL.
"""

import contextlib
import ctypes
import os
import selectors
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from monarch.runtime.messages import Message, Output

_READ_SIZE = 1 << 20
_MOST_IN_FLIGHT = 4 << 20
_fflush = ctypes.CDLL(None).fflush


def flush_streams() -> None:
    """In a proc: push all that Python and C have buffered into the pipes."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # User code may close or replace them.
            stream.flush()  # type: ignore[union-attr]
    _fflush(None)


class Listener(NamedTuple):
    address: str
    listener_id: int
    rank: int


@dataclass
class _Source:
    pipes: dict[int, int]
    """The pipe for each of the proc's descriptors."""
    listeners: list[Listener] = field(default_factory=list)
    """The last one gets the output, and the one before it takes over when it has gone."""
    is_read: bool = False


class Capture:
    """The agent's end of its procs' pipes. It is readable, as `fileno()`, when any of them is."""

    def __init__(self, agent: str, send: Callable[[str, Message], None]) -> None:
        self._agent, self._send = agent, send
        self._selector = selectors.DefaultSelector()
        self._sources: dict[str, _Source] = {}
        self._in_flight: dict[str, int] = {}

    def fileno(self) -> int:
        return self._selector.fileno()

    def open(self, proc: str, paths: dict[int, str]) -> None:
        source = self._sources[proc] = _Source({})
        for descriptor, path in paths.items():
            os.mkfifo(path, 0o600)
            # Opened for writing too, so that it is never at its end.
            source.pipes[descriptor] = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def close(self, proc: str) -> None:
        self.drain([proc])
        if source := self._sources.pop(proc, None):
            self._set_reading(source, False)
            for pipe in source.pipes.values():
                os.close(pipe)

    def listen(self, proc: str, listener: Listener) -> None:
        if source := self._sources.get(proc):
            self.drain([proc])
            source.listeners.append(listener)
            self._pace(source)

    def forget(self, address: str) -> None:
        """A process has gone, and listens no more."""
        self._in_flight.pop(address, None)
        for source in self._sources.values():
            source.listeners = [each for each in source.listeners if each.address != address]
            self._pace(source)

    def taken(self, address: str, size: int) -> None:
        if address in self._in_flight:
            self._count(address, -size)

    def read_ready(self) -> bool:
        """Forward what can be read now. Returns whether a pipe was close to full."""
        return self._forward([key.data for key, _ in self._selector.select(0)]) > 32 << 10

    def drain(self, procs: Iterable[str]) -> None:
        sources = filter(None, map(self._sources.get, procs))
        self._forward([(source, descriptor) for source in sources for descriptor in source.pipes])

    def _forward(self, pipes: list[tuple[_Source, int]]) -> int:
        batches: dict[tuple[str, int], list[tuple[int, int, bytes]]] = {}
        largest = 0
        for source, descriptor in pipes:
            try:
                data = os.read(source.pipes[descriptor], _READ_SIZE)
            except BlockingIOError:
                continue
            largest = max(largest, len(data))
            if source.listeners:
                address, listener_id, rank = source.listeners[-1]
                batches.setdefault((address, listener_id), []).append((rank, descriptor, data))
        for (address, listener_id), chunks in batches.items():
            self._send(address, Output(self._agent, listener_id, chunks))
            self._count(address, sum(len(data) for _, _, data in chunks))
        return largest

    def _count(self, address: str, size: int) -> None:
        before = self._in_flight.get(address, 0)
        self._in_flight[address] = before + size
        if (before > _MOST_IN_FLIGHT) != (before + size > _MOST_IN_FLIGHT):
            for source in self._sources.values():
                self._pace(source)

    def _pace(self, source: _Source) -> None:
        """A proc whose listener is behind waits on its pipe, as it would on a slow terminal."""
        behind = bool(source.listeners) and self._in_flight.get(source.listeners[-1].address, 0) > _MOST_IN_FLIGHT
        self._set_reading(source, not behind)

    def _set_reading(self, source: _Source, reading: bool) -> None:
        if reading != source.is_read:
            source.is_read = reading
            for descriptor, pipe in source.pipes.items():
                if reading:
                    self._selector.register(pipe, selectors.EVENT_READ, (source, descriptor))
                else:
                    self._selector.unregister(pipe)
