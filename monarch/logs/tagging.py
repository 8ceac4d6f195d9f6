"""A proc's end of its pipes: what Python writes there carries its cell or actor, and a record its level."""

import contextlib
import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import TextIO

from monarch.logs import authors, tags
from monarch.logs.format import STDERR, STDOUT, TRACE
from monarch.logs.tags import BEGIN_CELL, PLAIN_LEVELS, Tag

_fflush = ctypes.CDLL(None).fflush
_pipes: dict[int, int] = {}
"""Our own descriptors, as user code may point 1 and 2 elsewhere."""
_running_cell: int | None = None
_levels: dict[int, int] = {}
"""For each thread that is emitting a record, its level."""
_has_written: set[int] = set()


def install() -> None:
    authors.install()
    for descriptor, stream in ((STDOUT, sys.stdout), (STDERR, sys.stderr)):
        _pipes[descriptor] = os.dup(descriptor)
        # The stream objects stay: loggers hold them.
        stream.write = _tagging_write(descriptor, stream)  # type: ignore[method-assign]
    logging.Logger.callHandlers = _tagging_records(logging.Logger.callHandlers)  # type: ignore[method-assign, assignment]
    if logging.lastResort:
        logging.lastResort.setLevel(logging.INFO)


def set_level(level: int) -> None:
    logging.getLogger().setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)


def flush_streams() -> None:
    """Push all that Python and C have buffered into the pipes."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # User code may close or replace them.
            stream.flush()  # type: ignore[union-attr]
    _fflush(None)


def begin_cell(number: int) -> None:
    """On the main thread: output with no tag is this cell's, until the agent is told that it has ended."""
    global _running_cell
    _running_cell = number
    authors.cell.set(number)
    for pipe in _pipes.values():
        _send(pipe, Tag(BEGIN_CELL, 0, number, ""), b"")


def send(stream: int, level: int, text: str, through: int = STDOUT) -> None:
    """Write to one of the log's streams, in order with one of the descriptors. Outside a proc, do nothing."""
    if _pipes:
        actor, cell = authors.author()
        if _levels:
            _has_written.add(threading.get_ident())
        tag = Tag(stream, level, cell, actor.name if actor and not cell else "")
        _send(_pipes[through], tag, str.encode(text, errors="backslashreplace"))


def pause() -> None:
    """This author is about to wait for the user, so the bars that it has left will not be drawn again."""
    flush_streams()
    for descriptor in _pipes:
        send(TRACE, 0, "", descriptor)


def trace(record: logging.LogRecord, text: str) -> None:
    """Store a record without showing it."""
    send(TRACE, record.levelno, f"{record.filename}:{record.lineno}: {text}\n")


def _send(pipe: int, tag: Tag, data: bytes) -> None:
    for part in tags.wrap(tag, data):
        os.write(pipe, part)


def _tagging_write(descriptor: int, stream: TextIO) -> Callable[[str], int]:
    plain, pipe = stream.write, os.fstat(descriptor).st_ino
    thread, main, cell = threading.get_ident, threading.get_ident(), authors.cell.get

    def write(text: str, /) -> int:
        if cell() == _running_cell and not _levels and thread() == main:
            return plain(text)
        if stream.closed or os.fstat(descriptor).st_ino != pipe:
            return plain(text)
        send(descriptor, _levels.get(thread(), PLAIN_LEVELS[descriptor]), text, descriptor)
        return len(text)

    return write


def _tagging_records(
    call_handlers: Callable[[logging.Logger, logging.LogRecord], None],
) -> Callable[[logging.Logger, logging.LogRecord], None]:
    formatter = logging.Formatter()

    def call(logger: logging.Logger, record: logging.LogRecord) -> None:
        thread, (actor, cell) = threading.get_ident(), authors.author()
        if thread in _levels:  # A handler is logging.
            return call_handlers(logger, record)
        if actor and not cell and isinstance(record.msg, str) and record.msg:
            name = actor.mesh_id.replace("%", "%%") if record.args else actor.mesh_id
            record.msg = f"[actor={name}] {record.msg}"
        try:
            _levels[thread] = record.levelno
            call_handlers(logger, record)
            if thread not in _has_written and record.levelno >= logging.INFO and record.msg != "":
                try:
                    trace(record, formatter.format(record))
                except Exception as error:  # Its arguments are user code.
                    trace(record, f"a record could not be formatted ({error!r})")
        finally:
            _levels.pop(thread, None)
            _has_written.discard(thread)

    return call
