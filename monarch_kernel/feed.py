"""Where the coordinator sends output: to whoever follows the current work, or else to the attached front end."""

import asyncio
from collections import deque
from collections.abc import Collection

from monarch.logs.listen import ROUND_SECONDS
from monarch.runtime.port import Port
from monarch_kernel.protocol import Event, Progress, Text
from monarch_kernel.transcript import BURST_BYTES, Transcript


class Feed:
    def __init__(self, name: str, ranks: Collection[int]) -> None:
        self.front_end: Port[Event] | None = None
        self._name = name
        self._between_cells = self._current = Transcript(name, ranks, self._show_between_cells)
        self._follower: Port[Event] | None = None
        self._history: deque[Text] = deque()
        self._history_size = self._forgotten_lines = 0
        self._where = ""
        self._progress: Progress | None = None
        self._timer: asyncio.TimerHandle | None = None

    def write(self, rank: int, descriptor: int, data: bytes) -> None:
        self._current.feed(rank, descriptor, data)
        self._schedule()

    def begin(self, ranks: Collection[int], follower: Port[Event] | None) -> None:
        """Start on a cell's output. It is remembered, for a front end that comes to follow it later."""
        self._current.flush()
        self._history.clear()
        self._history_size = self._forgotten_lines = 0
        self._follower, self._progress = follower, None
        self._current = Transcript(self._name, ranks, self._show_in_cell)

    def end(self) -> None:
        if self._current is not self._between_cells:
            self._current.close()
        self._current, self._follower = self._between_cells, None

    def flush(self) -> None:
        self._current.flush()

    def follow(self, follower: Port[Event], from_start: bool = True) -> None:
        if from_start and self._forgotten_lines:
            follower.send(Text(2, f"... {self._forgotten_lines:,} earlier lines left out; {self._where}\n"))
        for text in self._history if from_start else ():
            follower.send(text)
        if self._current is not self._between_cells:
            self._follower, self._progress = follower, None

    def hurry(self) -> None:
        """Show the lines that are waiting to be merged."""
        self._current.round()
        self._current.round()

    def say(self, text: str) -> None:
        """Words of our own, after all that the ranks have written so far."""
        self.hurry()
        self._show_in_cell(Text(2, text + "\n"))

    def progress(self, progress: Progress) -> None:
        if self._follower and (self._progress is None or progress.seconds != self._progress.seconds):
            self._progress = progress
            self._follower.send(progress)

    def _schedule(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(ROUND_SECONDS, self._round)

    def _round(self) -> None:
        self._timer = None
        self._current.round()
        if self._current.is_waiting:
            self._schedule()

    def _show_between_cells(self, text: Text) -> None:
        if self.front_end:
            self.front_end.send(text)

    def _show_in_cell(self, text: Text) -> None:
        if self._follower:
            self._follower.send(text)
        self._history.append(text)
        self._history_size += len(text.text)
        while self._history_size > 1.5 * BURST_BYTES and len(self._history) > 1:
            oldest = self._history.popleft().text
            self._history_size -= len(oldest)
            self._forgotten_lines += oldest.count("\n")
            self._where = self._current.locate()
