"""A cell's output on its way to the screen: merged, labelled, and trimmed if it is a flood.

Jupyter's server drops output above 3 MB in 3 s. What would pass that is left out here instead, where it can be
counted, and the whole output goes to a file.
"""

import contextlib
import io
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import platformdirs

from monarch.logs.merge import Block, StreamMerger
from monarch_kernel.protocol import Text

BURST_BYTES = 1_500_000
BYTES_PER_SECOND = 200_000
MOST_SAVED_BYTES = 1 << 30
KEPT_DAYS = 7
_TAIL_LINES = 3
_TAIL_WIDTH = 500
_MOST_TAILS = 128


class _Spool:
    """The whole output: in memory while that is small, and then in a file."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._held: list[str] = []
        self._size = 0
        self._file: io.TextIOWrapper | None = None
        self._path = self._problem = ""

    def write(self, text: str) -> None:
        if not self._problem:
            self._held.append(text)
            self._size += len(text)
            if self._file or self._size > BURST_BYTES:
                self._save()

    def locate(self) -> str:
        self._save()
        if self._problem:
            return f"the output could not all be saved ({self._problem})" + (f" in {self._path}" if self._path else "")
        return f"the whole output is in {self._path}"

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _save(self) -> None:
        held, self._held = self._held, []
        try:
            self._file = self._file or self._create()
            self._file.writelines(held)
            self._file.flush()
        except OSError as error:
            self._problem = self._problem or error.strerror or str(error)
        if self._size > MOST_SAVED_BYTES:
            self._problem = "it passed 1 GiB"

    def _create(self) -> io.TextIOWrapper:
        folder = Path(platformdirs.user_state_dir("monarch"), "output")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for old in folder.glob("*.log"):
            with contextlib.suppress(FileNotFoundError):
                if old.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    old.unlink()
        descriptor, self._path = tempfile.mkstemp(".log", f"{self._name}-", folder)
        return os.fdopen(descriptor, "w", encoding="utf-8")


class Transcript:
    def __init__(self, name: str, ranks: Collection[int], show: Callable[[Text], None]) -> None:
        self._streams = {1: StreamMerger(ranks), 2: StreamMerger(ranks)}
        self._show = show
        self._spool = _Spool(name)
        self._allowance, self._counted_at = float(BURST_BYTES), time.monotonic()
        self._left_out = 0
        self._tails: dict[tuple[int, ...], deque[tuple[int, int, str]]] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._left_out) or any(merger.is_waiting for merger in self._streams.values())

    def feed(self, rank: int, descriptor: int, data: bytes) -> None:
        self._streams[descriptor].feed(rank, data)

    def round(self) -> None:
        self._pass_on(StreamMerger.take)
        if self._left_out and self._allowance > BURST_BYTES / 2:
            self._end_trimming()

    def flush(self) -> None:
        self._pass_on(StreamMerger.finish)
        if self._left_out:
            self._end_trimming()

    def locate(self) -> str:
        """Where the whole output is, in words."""
        return self._spool.locate()

    def close(self) -> None:
        self.flush()
        self._spool.close()

    def _pass_on(self, take: Callable[[StreamMerger], Iterable[Block]]) -> None:
        now = time.monotonic()
        self._allowance = min(BURST_BYTES, self._allowance + (now - self._counted_at) * BYTES_PER_SECOND)
        self._counted_at = now
        for descriptor, merger in self._streams.items():
            if shown := "".join([self._admit(descriptor, block) for block in take(merger)]):
                self._show(Text(descriptor, shown))

    def _admit(self, descriptor: int, block: Block) -> str:
        """The part of a block that there is room to show."""
        text = block.text()
        self._spool.write(text)
        cost = len(text.encode()) + len(block.lines)  # In JSON a newline takes two bytes.
        if not self._left_out and cost <= self._allowance:
            self._allowance -= cost
            return text
        room = 0 if self._left_out else int(len(text) * max(0, self._allowance) / cost)
        head = text[: text.rfind("\n", 0, room) + 1]
        self._allowance -= cost * len(head) / len(text)
        self._leave_out(descriptor, block.ranks, block.lines[head.count("\n") :])
        return head

    def _leave_out(self, descriptor: int, ranks: tuple[int, ...], lines: list[str]) -> None:
        self._left_out += len(lines)
        tail = self._tails[ranks] = self._tails.pop(ranks, deque(maxlen=_TAIL_LINES))
        last = lines[-_TAIL_LINES:]
        for position, line in enumerate(last, start=self._left_out - len(last)):
            if len(line) <= _TAIL_WIDTH:
                tail.append((position, descriptor, line))
        if len(self._tails) > _MOST_TAILS:
            del self._tails[next(iter(self._tails))]

    def _end_trimming(self) -> None:
        tail = sorted((*entry, ranks) for ranks, entries in self._tails.items() for entry in entries)
        if count := self._left_out - len(tail):
            self._show(Text(2, f"... {count:,} line{'s' * (count > 1)} left out; {self._spool.locate()}\n"))
        for descriptor in self._streams:
            text = "".join(Block(ranks, [line]).text() for _, stream, line, ranks in tail if stream == descriptor)
            if text:
                self._allowance -= len(text)
                self._show(Text(descriptor, text))
        self._left_out, self._tails = 0, {}
