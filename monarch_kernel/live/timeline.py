"""Merging a log's equal lines as they arrive, and keeping them in order of time.

A line is shown at once, without waiting for other ranks to print it too. So the newest lines stay open: they
are merged again with each arrival, and replace what was shown of them.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from monarch.logs.format import Chunk
from monarch.logs.merge import merge

OPEN_SECONDS = 2.0
# What is open is merged and sent many times over. Each rank's copy counts.
_MOST_OPEN_PASSAGES = 512
_MOST_OPEN_CHARACTERS = 200_000


class Passage(NamedTuple):
    """Consecutive lines that the same ranks printed. The browser gets it as a list."""

    time: float
    stream: int
    level: int
    cell: int
    origin: str
    ranks: tuple[int, ...]
    text: str
    """Without the last newline."""

    def chunks(self) -> Iterator[Chunk]:
        for rank in self.ranks:
            yield Chunk(self.time, rank, self.stream, self.level, self.cell, self.origin, self.text + "\n")


class Timeline:
    def __init__(self) -> None:
        self.open: list[Passage] = []

    def add(self, chunks: Iterable[Chunk]) -> list[Passage]:
        """Returns the passages that will not change again. They come before those that are open."""
        settled: list[Passage] = []
        for _, period in groupby(chunks, lambda chunk: chunk.time // OPEN_SECONDS):
            arrivals = list(period)
            settled += self._settle(before=arrivals[0].time - OPEN_SECONDS)
            self.open = _merge_streams([chunk for passage in self.open for chunk in passage.chunks()] + arrivals)
        return settled + self._settle(before=0)

    def _settle(self, before: float) -> list[Passage]:
        cut, passages, characters = len(self.open), 0, 0
        for passage in reversed(self.open):
            passages += len(passage.ranks)
            characters += len(passage.ranks) * len(passage.text)
            if passage.time < before or passages > _MOST_OPEN_PASSAGES or characters > _MOST_OPEN_CHARACTERS:
                break
            cut -= 1
        settled, self.open = self.open[:cut], self.open[cut:]
        return settled


def _merge_streams(chunks: list[Chunk]) -> list[Passage]:
    """As in a cell, a rank's order is kept within each stream."""
    streams = groupby(sorted(chunks, key=attrgetter("stream")), attrgetter("stream"))
    return sorted((passage for _, stream in streams for passage in _merge_stream(stream)), key=attrgetter("time"))


def _merge_stream(chunks: Iterable[Chunk]) -> Iterator[Passage]:
    """Each passage is cut from one chunk of each of its ranks, and is no earlier than what those printed before."""
    marks: dict[tuple[int, int, str], str] = {}
    lines: dict[int, list[str]] = defaultdict(list)
    unread: dict[int, deque[tuple[Chunk, int]]] = defaultdict(deque)
    for chunk in chunks:
        # A leading character keeps equal words of another level, cell or actor from merging.
        mark = marks.setdefault((chunk.level, chunk.cell, chunk.origin), chr(256 + len(marks)))
        lines[chunk.rank] += (mark + chunk.text[:-1].replace("\n", "\n" + mark)).split("\n")
        unread[chunk.rank].append((chunk, len(lines[chunk.rank])))
    positions, times = dict.fromkeys(lines, 0), dict.fromkeys(lines, 0.0)
    for block in merge(lines):
        start = 0
        while start < len(block.lines):
            count = min(len(block.lines) - start, *(unread[rank][0][1] - positions[rank] for rank in block.ranks))
            time = max(max(times[rank], unread[rank][0][0].time) for rank in block.ranks)
            chunk, marked = unread[block.ranks[0]][0][0], "\n".join(block.lines[start : start + count])
            text = marked[1:].replace("\n" + marked[0], "\n")
            yield Passage(time, chunk.stream, chunk.level, chunk.cell, chunk.origin, block.ranks, text)
            start += count
            for rank in block.ranks:
                positions[rank], times[rank] = positions[rank] + count, time
                if positions[rank] == unread[rank][0][1]:
                    unread[rank].popleft()
