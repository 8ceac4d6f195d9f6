"""Writing logs, which is the agent's job, and deleting old ones."""

import contextlib
import fcntl
import logging
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from monarch.logs import format
from monarch.logs.format import DESCRIPTION, NO_RANK, NOTICE, Chunk
from monarch.runtime.messages import NewLog

MOST_BYTES = 256_000_000
MOST_BYTES_IN_ALL = 2_000_000_000
KEPT_DAYS = 7
_SEGMENTS = 32


class LogWriter:
    """It never raises. What cannot be written is counted, and the log says so once it can be written again."""

    def __init__(self, log: NewLog, most_bytes: int = MOST_BYTES) -> None:
        self.problem = ""
        """Why the latest lines were lost, if they were."""
        self._folder, self._description = Path(log.folder), log.description
        self._most_bytes = most_bytes
        self._lock: int | None = None
        self._segment: int | None = None
        self._starts: list[int] = []
        self._size = self._lost_lines = 0
        self._is_mid_line = False
        with contextlib.suppress(OSError):  # Each write tries again.
            self._create()

    def write(self, chunks: Sequence[Chunk]) -> None:
        text = "".join(map(format.encode, chunks))
        if self._lost_lines:
            loss = f"... {self._lost_lines:,} lines could not all be saved ({self.problem})\n"
            notice = format.encode(Chunk(chunks[0].time, NO_RANK, NOTICE, logging.ERROR, 0, "", loss))
            text = "\n" * self._is_mid_line + notice + text
        try:
            self._append(text.encode())
            self.problem, self._lost_lines = "", 0
        except OSError as error:
            self.problem = error.strerror or str(error)
            self._lost_lines += sum(chunk.text.count("\n") for chunk in chunks)

    def close(self) -> None:
        for descriptor in (self._segment, self._lock):
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        if not self._size:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _create(self) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(self._folder / DESCRIPTION, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.write(lock, self._description.encode())
        except OSError:
            os.close(lock)
            raise
        self._lock = lock
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_SH)

    def _append(self, data: bytes) -> None:
        if self._lock is None:
            self._create()
        is_full = bool(self._starts) and self._size - self._starts[-1] >= self._most_bytes / _SEGMENTS
        if self._segment is None or (is_full and not self._is_mid_line):
            self._begin_segment()
        assert self._segment is not None
        while data:
            written = os.write(self._segment, data)
            self._size += written
            self._is_mid_line, data = data[written - 1] != ord("\n"), data[written:]
        while len(self._starts) > 1 and self._size - self._starts[0] > self._most_bytes:
            format.segment_path(self._folder, self._starts.pop(0)).unlink(missing_ok=True)

    def _begin_segment(self) -> None:
        path = format.segment_path(self._folder, self._size)
        previous, self._segment = self._segment, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._starts.append(self._size)
        if previous is not None:
            os.close(previous)


def is_being_written(folder: Path) -> bool:
    try:
        with open(folder / DESCRIPTION, "r+b") as description:
            fcntl.flock(description, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(description, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def measure(folder: Path) -> tuple[float, int]:
    """When a log was last written, and its size."""
    files = [path.stat() for path in folder.iterdir()]
    return max((file.st_mtime for file in files), default=0.0), sum(file.st_size for file in files)


def expire(root: Path, most_bytes: int = MOST_BYTES_IN_ALL) -> None:
    """Delete the logs of meshes that have ended: those that are old, and the oldest if there are too many."""
    ended = []
    with contextlib.suppress(OSError):  # Other agents delete them too.
        for description in root.glob(f"*/{DESCRIPTION}"):
            if not is_being_written(description.parent):
                ended.append((*measure(description.parent), description.parent))
    total = 0
    for written_at, size, folder in sorted(ended, reverse=True):
        total += size
        if total > most_bytes or written_at < time.time() - KEPT_DAYS * 86400:
            shutil.rmtree(folder, ignore_errors=True)
