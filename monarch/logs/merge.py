"""Merging the lines that several ranks print.

Only identical lines merge, and no rank's lines are reordered. So the lines whose label includes a rank are
exactly that rank's output.
"""

import codecs
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from monarch.runtime.selector import label_of

LONGEST_LINE = 1 << 20

_Ranks = tuple[int, ...]


class Block(NamedTuple):
    """Consecutive lines that the same ranks printed."""

    ranks: _Ranks
    lines: list[str]

    def text(self, label: str | None = None) -> str:
        prefix = f"[{label or label_of(self.ranks)}] "
        return prefix + f"\n{prefix}".join(self.lines) + "\n"


def merge(lines_by_rank: Mapping[int, Sequence[str]]) -> Iterator[Block]:
    groups: dict[tuple[str, ...], _Ranks] = {}
    for rank, lines in sorted(lines_by_rank.items()):
        if key := tuple(lines):
            groups[key] = (*groups.get(key, ()), rank)
    seen: set[str] = set()
    shared: set[str] = set()
    if len(groups) > 1:
        for key in groups:
            shared |= seen.intersection(key)
            seen.update(key)
    if shared:
        yield from _join_neighbours(_interleave({ranks: deque(key) for key, ranks in groups.items()}, shared))
    else:
        yield from (Block(ranks, list(key)) for key, ranks in groups.items())


def _interleave(queues: dict[_Ranks, deque[str]], shared: set[str]) -> Iterator[Block]:
    """Take lines from the heads of the queues, holding back those that another queue has further down."""
    remaining = {ranks: Counter(line for line in queue if line in shared) for ranks, queue in queues.items()}
    holders = Counter(line for counts in remaining.values() for line in counts)
    while queues:
        heads: dict[str, list[_Ranks]] = {}
        for ranks, queue in queues.items():
            heads.setdefault(queue[0], []).append(ranks)
        ready = [line for line, groups in heads.items() if holders[line] <= len(groups)]
        # Where queues have lines in opposite orders, one has to go unmerged: that of the longest queue.
        for line in ready or [max(queues.values(), key=len)[0]]:
            for ranks in heads[line]:
                queues[ranks].popleft()
                if not queues[ranks]:
                    del queues[ranks]
                if line in shared:
                    remaining[ranks][line] -= 1
                    holders[line] -= not remaining[ranks][line]
            yield Block(tuple(sorted(rank for ranks in heads[line] for rank in ranks)), [line])


def _join_neighbours(blocks: Iterable[Block]) -> Iterator[Block]:
    joined: Block | None = None
    for block in blocks:
        if joined and joined.ranks == block.ranks:
            joined.lines.extend(block.lines)
            continue
        if joined:
            yield joined
        joined = block
    if joined:
        yield joined


class _Lines:
    """One rank's stream, cut into lines."""

    def __init__(self) -> None:
        self.complete: list[str] = []
        self.waited = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._partial = ""

    def feed(self, data: bytes, final: bool = False) -> None:
        text = self._partial + self._decoder.decode(data, final)
        *lines, self._partial = text.split("\n")
        if "\r" in text:
            lines = [_overwritten(line) for line in lines]
            self._partial = _overwritten(self._partial) + ("\r" if self._partial.endswith("\r") else "")
        self.complete += lines
        if self._partial and (final or len(self._partial) > LONGEST_LINE):
            self.complete.append(_overwritten(self._partial))
            self._partial = ""


def _overwritten(line: str) -> str:
    """What a progress bar leaves of a line. A carriage return would wipe out the label."""
    return line.rstrip("\r").rpartition("\r")[2]


class StreamMerger:
    """One stream of several ranks. A line waits one round of `take` for the other ranks to print it too."""

    def __init__(self, expected: Collection[int]) -> None:
        self._expected = set(expected)
        self._ranks: dict[int, _Lines] = {}

    @property
    def is_waiting(self) -> bool:
        return any(lines.complete for lines in self._ranks.values())

    def feed(self, rank: int, data: bytes) -> None:
        if rank not in self._ranks:
            self._ranks[rank] = _Lines()
        self._ranks[rank].feed(data)

    def take(self) -> list[Block]:
        """The lines that have waited a round, and those that every expected rank has printed."""
        taken: list[Block] = []
        for block in self._merge():
            overdue = any(lines.waited > 0 for lines in self._ranks.values())
            if not overdue and not self._expected.issubset(block.ranks):
                break
            taken.append(block)
            for rank in block.ranks:
                self._ranks[rank].waited -= len(block.lines)
                del self._ranks[rank].complete[: len(block.lines)]
        for lines in self._ranks.values():
            lines.waited = len(lines.complete)
        return taken

    def finish(self) -> list[Block]:
        """Everything, unfinished lines too."""
        for lines in self._ranks.values():
            lines.feed(b"", final=True)
        blocks = self._merge()
        self._ranks.clear()
        return blocks

    def _merge(self) -> list[Block]:
        return list(merge({rank: lines.complete for rank, lines in self._ranks.items()}))
