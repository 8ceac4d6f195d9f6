"""Merging the lines that several ranks print.

Only identical lines merge, and no rank's lines are reordered. So the lines whose label includes a rank are
exactly that rank's output.
"""

import heapq
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from monarch.logs.format import NO_RANK
from monarch.runtime.selector import label_of

ROUND_SECONDS = 0.1
"""How often mergers are asked for their lines."""

_Ranks = tuple[int, ...]


class Block(NamedTuple):
    """Consecutive lines that the same ranks printed."""

    ranks: _Ranks
    """Empty for words of our own."""
    lines: list[str]
    remark: str = ""
    """Goes between the label and each line."""

    def text(self) -> str:
        label = "coordinator" if self.ranks == (NO_RANK,) else label_of(self.ranks)
        prefix = f"[{label}] {self.remark}" if self.ranks else ""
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
    """Take lines from the heads of the queues, holding back those that another queue has further down.

    A round looks only at the queues that the last one moved, so the time is linear in the lines.
    """
    groups, lines = list(queues), list(queues.values())
    remaining = [Counter(line for line in queue if line in shared) for queue in lines]
    holders = Counter(line for counts in remaining for line in counts)
    heads: dict[str, list[int]] = {}
    by_length = sorted((-len(queue), at) for at, queue in enumerate(lines))
    moved = list(range(len(lines)))
    while moved or heads:
        for at in moved:
            heads.setdefault(lines[at][0], []).append(at)
        arrived = dict.fromkeys(lines[at][0] for at in moved)
        ready = [line for line in arrived if holders[line] <= len(heads[line])]
        ready.sort(key=lambda line: min(heads[line]))
        moved = []
        # Where queues have lines in opposite orders, one has to go unmerged: that of the longest queue.
        for line in ready or [_longest(lines, by_length)[0]]:
            takers = heads.pop(line)
            for at in takers:
                lines[at].popleft()
                if lines[at]:
                    moved.append(at)
                if line in shared:
                    remaining[at][line] -= 1
                    holders[line] -= not remaining[at][line]
            yield Block(tuple(sorted(rank for at in takers for rank in groups[at])), [line])


def _longest(queues: Sequence[deque[str]], by_length: list[tuple[int, int]]) -> deque[str]:
    """`by_length` is a heap of the queues' negated lengths and places, in which a length may be out of date."""
    while -by_length[0][0] != len(longest := queues[by_length[0][1]]):
        heapq.heapreplace(by_length, (-len(longest), by_length[0][1]))
    return longest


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


class StreamMerger:
    """One stream of several ranks. A line waits one round of `take` for the other ranks to print it too."""

    def __init__(self, expected: Collection[int]) -> None:
        self._expected = expected
        self._lines: dict[int, list[str]] = {}
        self._waited: dict[int, int] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._lines)

    def feed(self, rank: int, lines: list[str]) -> None:
        self._lines.setdefault(rank, []).extend(lines)

    def take(self) -> list[Block]:
        """The lines that have waited a round, and those that every expected rank has printed."""
        taken: list[Block] = []
        counts: Counter[int] = Counter()
        overdue = sum(self._waited.values())
        for block in merge(self._lines):
            if not overdue and not set(block.ranks).issuperset(self._expected):
                break
            taken.append(block)
            for rank in block.ranks:
                overdue -= max(0, min(len(block.lines), self._waited.get(rank, 0) - counts[rank]))
                counts[rank] += len(block.lines)
        self._lines = {rank: rest for rank, lines in self._lines.items() if (rest := lines[counts[rank] :])}
        self._waited = {rank: len(lines) for rank, lines in self._lines.items()}
        return taken

    def finish(self) -> list[Block]:
        lines, self._lines, self._waited = self._lines, {}, {}
        return list(merge(lines))
