"""Where the coordinator sends output: a cell's to whoever follows it, and all else to the attached front end."""

import asyncio
import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from monarch.logs import bars
from monarch.logs.format import STDERR, Chunk
from monarch.logs.merge import ROUND_SECONDS, Block
from monarch.logs.printer import join
from monarch.logs.trim import where_in_log
from monarch.runtime.messages import Output, Unfinished
from monarch.runtime.port import Port
from monarch_kernel.history import History
from monarch_kernel.protocol import Aside, Bars, Display, Event, Progress, Redraw, Text
from monarch_kernel.transcript import Budget, Piece, Transcript

_SHARE_OF_ASIDES = 0.25


@dataclass
class _Cell:
    number: int
    budget: Budget
    transcript: Transcript
    follower: Port[Event] | None
    history: History = field(default_factory=History)
    is_running: bool = True
    is_stale: bool = False
    """The screen still has something that was cleared."""
    awaits_output: bool = False
    """As after `clear_output(wait=True)`."""
    progress: Progress | None = None
    bars: list[str] = field(default_factory=list)


class Feed:
    def __init__(self, name: str, ranks: Collection[int]) -> None:
        self.front_end: Port[Event] | None = None
        self._name, self._ranks = name, ranks
        self._cell: _Cell | None = None
        """The latest one."""
        self._asides: dict[tuple[int, str], Transcript] = {}
        """Output that is not the running cell's, by its cell and actor."""
        self._budget_of_asides = Budget(_SHARE_OF_ASIDES)
        self._unfinished: dict[int, Unfinished] = {}
        self._log_problem = ""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def _running(self) -> _Cell | None:
        return self._cell if self._cell and self._cell.is_running else None

    def take(self, output: Output) -> None:
        self._log_problem = output.log_problem
        self._unfinished.update(output.unfinished)
        cell = self._running
        for chunk in map(Chunk._make, output.chunks):
            if cell and chunk.cell == cell.number:
                cell.transcript.feed(chunk)
                continue
            if (author := (chunk.cell, chunk.origin)) not in self._asides:
                locate = functools.partial(self._locate, chunk.cell)
                self._asides[author] = Transcript(self._ranks, self._budget_of_asides, locate)
            self._asides[author].feed(chunk)
        self._schedule()

    def begin(self, number: int, ranks: Collection[int], follower: Port[Event] | None) -> None:
        self._show_asides(is_last=False)
        budget = Budget()
        self._cell = _Cell(number, budget, Transcript(ranks, budget, functools.partial(self._locate, number)), follower)

    def end(self) -> None:
        if cell := self._running:
            self._show_cell(cell, is_last=True)
            cell.is_running, cell.follower = False, None

    def flush(self) -> None:
        """Show the lines that are waiting to be merged."""
        self._show_asides(is_last=True)
        if cell := self._running:
            self._show_cell(cell, is_last=True)

    def follow(self, follower: Port[Event], from_start: bool = True) -> None:
        if self._cell and from_start:
            pieces = self._cell.history.pieces(self._locate(self._cell.number))
            self._cell.budget.text.spend(self._cell.budget.text.left() * (not self._cell.budget.afford(pieces)))
            for event in _events(pieces):
                follower.send(event)
        if cell := self._running:
            cell.follower, cell.progress, cell.bars, cell.is_stale = follower, None, [], False
            self._schedule()

    def say(self, text: str) -> None:
        """Words of our own, after all that the ranks have written so far."""
        if cell := self._running:
            self._show_cell(cell, is_last=True)
            self._send(cell, [(STDERR, Block((), [text]))])

    def progress(self, progress: Progress) -> None:
        cell = self._running
        if cell and cell.follower and (cell.progress is None or progress.seconds != cell.progress.seconds):
            cell.progress = progress
            cell.follower.send(progress)

    def _locate(self, cell: int) -> str:
        return where_in_log(f"%monarch logs {self._name} --text" + f" --cell {cell}" * bool(cell), self._log_problem)

    def _schedule(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(ROUND_SECONDS, self._round)

    def _round(self) -> None:
        self._timer = None
        self._show_asides(is_last=False)
        if cell := self._running:
            self._show_cell(cell, is_last=False)
            self._show_bars(cell)
        if self._asides or (cell and (cell.transcript.is_waiting or (cell.is_stale and not cell.awaits_output))):
            self._schedule()

    def _show_asides(self, is_last: bool) -> None:
        for (number, actor), transcript in list(self._asides.items()):
            remark = f"(actor {actor}) " if actor else "(background) "
            remark = f"(thread of cell {number}) " if number else remark * bool(self._running)
            if (events := _events(transcript.take(is_last, remark)[1])) and self.front_end:
                self.front_end.send(Aside(number, events))
            if not transcript.is_waiting:
                del self._asides[number, actor]

    def _show_cell(self, cell: _Cell, is_last: bool) -> None:
        clears, pieces = cell.transcript.take(is_last)
        for clear in clears:
            cell.is_stale |= cell.history.clear(clear)
        cell.awaits_output = not pieces and (all(clear.waits for clear in clears) if clears else cell.awaits_output)
        if cell.is_stale and cell.follower and not cell.awaits_output:
            kept = cell.history.pieces(self._locate(cell.number))
            if cell.budget.afford(kept):
                cell.is_stale, cell.bars = False, []
                cell.follower.send(Redraw(_events(kept), bool(pieces)))
        self._send(cell, pieces)

    def _send(self, cell: _Cell, pieces: list[Piece]) -> None:
        for event in _events(pieces) if cell.follower else ():
            cell.follower.send(event)  # type: ignore[union-attr]
        for piece in pieces:
            cell.history.add(piece)

    def _show_bars(self, cell: _Cell) -> None:
        own = {rank: [row for number, row in rows if number == cell.number] for rank, rows in self._unfinished.items()}
        if cell.follower and (rows := bars.compact_view(own)) != cell.bars:
            cell.bars = rows
            cell.follower.send(Bars(rows))


def _events(pieces: Iterable[Piece]) -> list[Text | Display]:
    events: list[Text | Display] = []
    for is_display, group in itertools.groupby(pieces, lambda piece: isinstance(piece, Display)):
        run: list[Any] = list(group)
        events += run if is_display else itertools.starmap(Text, join(run))
    return events
