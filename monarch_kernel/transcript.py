"""Output on its way to the screen: merged, labelled, and trimmed if it is a flood."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from monarch.logs import bars
from monarch.logs.format import DISPLAY, STDERR, STDOUT, Chunk
from monarch.logs.merge import Block, StreamMerger
from monarch.logs.trim import Allowance, Shown, Trimmer, cost_of
from monarch_kernel.protocol import Bundle, Display

# With the messages for its label and for the text before it, a display takes three of Jupyter's 1,000 a second.
_DISPLAY_BURST, _DISPLAYS_PER_SECOND = 400, 100
_DISPLAY_BYTES = 100_000
"""A larger display counts as several."""


class Clear(NamedTuple):
    """`clear_output`, for one descriptor. Displays go with stdout."""

    descriptor: int
    ranks: tuple[int, ...]
    waits: bool


Piece = Shown | Display


class Budget:
    """What may still be sent to a front end."""

    def __init__(self, share: float = 1.0) -> None:
        self.text = Allowance(share)
        self.displays = Allowance(share, _DISPLAY_BURST, _DISPLAYS_PER_SECOND)

    def afford(self, pieces: Collection[Piece]) -> bool:
        text = sum(cost_of(piece[1]) for piece in pieces if not isinstance(piece, Display))
        displays = sum(_cost_of_display(piece) for piece in pieces if isinstance(piece, Display))
        if can := text <= self.text.left() and displays <= self.displays.left():
            self.text.spend(text)
            self.displays.spend(displays)
        return can


class _Message(str):
    """From a rank's `Publisher`. It is merged like a line, which keeps it in its place among the lines."""


def without(piece: Piece, clear: Clear) -> Piece | None:
    """What a `clear_output` on some ranks leaves."""
    if isinstance(piece, Display):
        if clear.descriptor != STDOUT or piece.is_update:
            return piece
        bundles = {rank: bundle for rank, bundle in piece.bundles.items() if rank not in clear.ranks}
        return piece._replace(bundles=bundles) if bundles else None
    descriptor, block = piece
    if descriptor != clear.descriptor or not block.ranks:
        return piece
    ranks = tuple(rank for rank in block.ranks if rank not in clear.ranks)
    return (descriptor, block._replace(ranks=ranks)) if ranks else None


class Transcript:
    """The output of one cell, thread or actor on all ranks."""

    def __init__(self, ranks: Collection[int], budget: Budget, locate: Callable[[], str]) -> None:
        self._mergers = {STDOUT: StreamMerger(ranks), STDERR: StreamMerger(ranks)}
        self._budget, self._locate = budget, locate
        self._trimmer = Trimmer(budget.text, locate)
        self._has_messages = False
        self._updates: dict[str, Display] = {}
        self._displays_left_out = 0

    @property
    def is_waiting(self) -> bool:
        is_held = bool(self._trimmer.left_out or self._updates or self._displays_left_out)
        return is_held or any(merger.is_waiting for merger in self._mergers.values())

    def feed(self, chunk: Chunk) -> None:
        if chunk.stream == DISPLAY:
            self._has_messages = True
            self._mergers[chunk.level].feed(chunk.rank, list(map(_Message, chunk.lines())))
        else:
            self._mergers[chunk.stream].feed(chunk.rank, bars.lines_of(chunk))

    def take(self, is_last: bool, remark: str = "") -> tuple[list[Clear], list[Piece]]:
        """One round: what to clear of earlier rounds, and what to show after that."""
        merged = [
            (descriptor, block._replace(remark=remark))
            for descriptor, merger in self._mergers.items()
            for block in (merger.finish() if is_last else merger.take())
        ]
        clears, pieces = _apply_clears(_parse(merged)) if self._has_messages else ([], merged)
        shown: list[Piece] = []
        for piece in pieces:
            shown += self._admit(piece) if isinstance(piece, Display) else self._trimmer.admit(*piece)
        shown += self._trimmer.resume(is_last)
        return clears, shown + self._resume_displays(is_last)

    def _admit(self, display: Display) -> list[Display]:
        held = self._updates.get(display.key)
        if display.is_update:  # Only the latest of each rank matters.
            self._updates[display.key] = display._replace(bundles={**(held.bundles if held else {}), **display.bundles})
            return []
        for rank in display.bundles if held else ():
            held.bundles.pop(rank, None)  # type: ignore[union-attr]
        if self._budget.displays.left() <= 0:
            self._displays_left_out += 1
            return []
        self._budget.displays.spend(_cost_of_display(display))
        return [display]

    def _resume_displays(self, is_last: bool) -> list[Piece]:
        allowance, shown = self._budget.displays, list[Piece]()
        while self._updates and (is_last or allowance.left() > 0):
            shown.append(update := self._updates.pop(next(iter(self._updates))))
            allowance.spend(_cost_of_display(update))
        if (count := self._displays_left_out) and (is_last or allowance.left() > allowance.burst / 2):
            self._displays_left_out = 0
            shown.append((STDERR, Block((), [f"... {count:,} display{'s' * (count > 1)} left out; {self._locate()}"])))
        return shown


def _cost_of_display(display: Display) -> float:
    return len(set(map(id, display.bundles.values()))) * (1 + display.size / _DISPLAY_BYTES)


def _parse(merged: Iterable[Shown]) -> Iterator[Piece | Clear]:
    for descriptor, block in merged:
        for is_message, lines in itertools.groupby(block.lines, lambda line: isinstance(line, _Message)):
            if is_message:
                yield from (_parse_message(descriptor, block, line) for line in lines)
            else:
                yield descriptor, block._replace(lines=list(lines))


def _parse_message(descriptor: int, block: Block, line: str) -> Piece | Clear:
    try:
        message = json.loads(line)
    except json.JSONDecodeError:
        return STDERR, block._replace(lines=["(a display was lost: processes of the rank sent several at once)"])
    if isinstance(message, bool):
        return Clear(descriptor, block.ranks, message)
    key, showing, (data, metadata) = message
    bundle: Bundle = (data, metadata)
    return Display(key, showing, dict.fromkeys(block.ranks, bundle), block.remark, len(line))


def _apply_clears(items: Iterable[Piece | Clear]) -> tuple[list[Clear], list[Piece]]:
    """What is cleared within the round in which it came is never sent."""
    clears: dict[int, Clear] = {}
    pieces: list[Piece] = []
    for item in reversed(list(items)):
        if isinstance(item, Clear):
            later = clears.get(item.descriptor, item)
            clears[item.descriptor] = later._replace(ranks=tuple({*later.ranks, *item.ranks}))
            continue
        clear = clears.get(STDOUT if isinstance(item, Display) else item[0])
        if left := without(item, clear) if clear else item:
            pieces.append(left)
    return list(clears.values()), pieces[::-1]
