"""Capturing output at the descriptors, so that C code and child processes are heard too.

The agent reads the pipes. A reader inside the proc would deadlock when native code fills one while it holds
the GIL.
"""

import logging
import os
import selectors
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from monarch.logs.format import DISPLAY, NO_RANK, STDERR, STDOUT, TRACE, Chunk
from monarch.logs.source import Source
from monarch.logs.writers import Writers
from monarch.runtime.messages import Message, NewLog, Output, Unfinished

_READ_SIZE = 1 << 20
_MOST_IN_FLIGHT = 4 << 20
_LAST_WORDS = 4000


class Listener(NamedTuple):
    address: str | None
    """None once it has gone. The log goes on."""
    listener_id: int
    rank: int
    log: NewLog


@dataclass(eq=False)
class _Proc:
    pipes: dict[int, int]
    """The pipe for each of the proc's descriptors."""
    listeners: list[Listener] = field(default_factory=list)
    """The last one gets the output, and the one before it takes over when it has gone."""
    source: Source = field(default_factory=Source)
    unfinished: Unfinished = field(default_factory=list)
    """As the listener last heard."""
    is_read: bool = False
    last_words: str = ""
    """The end of its stderr."""


class Capture:
    """The agent's end of its procs' pipes. It is readable, as `fileno()`, when any of them is."""

    def __init__(self, agent: str, send: Callable[[str, Message], None]) -> None:
        self._agent, self._send = agent, send
        self._selector = selectors.DefaultSelector()
        self._procs: dict[str, _Proc] = {}
        self._in_flight: dict[str, int] = {}
        self.writers = Writers(agent, send)

    def fileno(self) -> int:
        return self._selector.fileno()

    def open(self, address: str, paths: dict[int, str], listener: Listener) -> None:
        proc = self._procs[address] = _Proc({})
        self._add_listener(proc, listener)
        for descriptor, path in paths.items():
            os.mkfifo(path, 0o600)
            # Opened for writing too, so that it is never at its end.
            proc.pipes[descriptor] = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._pace(proc)

    def close(self, address: str, death: str | None) -> str:
        """`death` is how the proc ended, if nobody had asked it to. Returns the end of its stderr."""
        if proc := self._procs.pop(address, None):
            self._read(proc, proc.pipes)
            proc.source.finish()
            self._forward([proc])
            _, _, rank, log = proc.listeners[-1]
            if death and rank != NO_RANK:
                self.writers.write(log, [Chunk(time.time(), rank, TRACE, logging.ERROR, 0, "", f"{death}\n")])
            self._set_reading(proc, False)
            for pipe in proc.pipes.values():
                os.close(pipe)
            self._close_unused_logs()
        return proc.last_words.strip() if proc else ""

    def listen(self, address: str, listener: Listener) -> None:
        if proc := self._procs.get(address):
            self.drain([address])
            self._add_listener(proc, listener)
            self._pace(proc)

    def forget(self, address: str) -> None:
        """A process has gone, and listens no more."""
        self._in_flight.pop(address, None)
        for proc in self._procs.values():
            if any(each.address == address for each in proc.listeners):
                others = [each for each in proc.listeners if each.address != address]
                proc.listeners = others or [proc.listeners[-1]._replace(address=None)]
                self._pace(proc)
        self._close_unused_logs()

    def taken(self, address: str, size: int) -> None:
        if address in self._in_flight:
            self._count(address, -size)

    def read_ready(self) -> bool:
        """Forward what can be read now. Returns whether a pipe was close to full."""
        ready = [key.data for key, _ in self._selector.select(0)]
        largest = max((self._read(proc, [descriptor]) for proc, descriptor in ready), default=0)
        self._forward({proc: None for proc, _ in ready})
        return largest > 32 << 10

    def drain(self, addresses: Iterable[str], ends_cell: bool = False) -> None:
        procs = list(filter(None, map(self._procs.get, addresses)))
        for proc in procs:
            self._read(proc, proc.pipes)
            if ends_cell:
                proc.source.end_cell()
        self._forward(procs)

    def tick(self) -> None:
        settling = [proc for proc in self._procs.values() if proc.source.is_settling and proc.is_read]
        for proc in settling:
            self._read(proc, proc.pipes)
            proc.source.settle()
        self._forward(settling)
        self.writers.expire_old_logs()

    def _add_listener(self, proc: _Proc, listener: Listener) -> None:
        proc.listeners.append(listener)
        self.writers.hold(listener.log, self._agent)

    def _close_unused_logs(self) -> None:
        self.writers.release(self._agent, {each.log for proc in self._procs.values() for each in proc.listeners})

    def _read(self, proc: _Proc, descriptors: Iterable[int]) -> int:
        largest = 0
        for descriptor in descriptors:
            try:
                data = os.read(proc.pipes[descriptor], _READ_SIZE)
            except BlockingIOError:
                continue
            largest = max(largest, len(data))
            proc.source.feed(descriptor, data)
        return largest

    def _forward(self, procs: Iterable[_Proc]) -> None:
        batches: dict[tuple[str | None, int, NewLog], tuple[list[Chunk], dict[int, Unfinished]]] = {}
        for proc in procs:
            written, unfinished = proc.source.take(), proc.source.unfinished()
            if written or unfinished != proc.unfinished:
                address, listener_id, rank, log = proc.listeners[-1]
                chunks, changes = batches.setdefault((address, listener_id, log), ([], {}))
                chunks += [Chunk(when, rank, *tag, text) for when, tag, text in written]
                said = (text[-_LAST_WORDS:] for _, tag, text in written if tag[0] == STDERR)
                proc.last_words = "".join([proc.last_words, *said])[-_LAST_WORDS:]
                if unfinished != proc.unfinished:
                    changes[rank] = proc.unfinished = unfinished
        for (address, listener_id, log), (chunks, changes) in batches.items():
            if stored := [chunk for chunk in chunks if chunk.stream != DISPLAY]:
                self.writers.write(log, stored)
            shown = [chunk for chunk in chunks if chunk.stream in (STDOUT, STDERR, DISPLAY)]
            if address and (shown or changes):
                size = sum(len(chunk.text) + 100 for chunk in shown) + 100 * len(changes)
                problem = self.writers.problem(log)
                self._send(address, Output(self._agent, listener_id, list(map(tuple, shown)), changes, size, problem))
                self._count(address, size)

    def _count(self, address: str, size: int) -> None:
        before = self._in_flight.get(address, 0)
        self._in_flight[address] = before + size
        if (before > _MOST_IN_FLIGHT) != (before + size > _MOST_IN_FLIGHT):
            for proc in self._procs.values():
                self._pace(proc)

    def _pace(self, proc: _Proc) -> None:
        """A proc whose listener is behind waits on its pipe, as it would on a slow terminal."""
        self._set_reading(proc, self._in_flight.get(proc.listeners[-1].address or "", 0) <= _MOST_IN_FLIGHT)

    def _set_reading(self, proc: _Proc, reading: bool) -> None:
        if reading != proc.is_read:
            proc.is_read = reading
            for descriptor, pipe in proc.pipes.items():
                if reading:
                    self._selector.register(pipe, selectors.EVENT_READ, (proc, descriptor))
                else:
                    self._selector.unregister(pipe)
