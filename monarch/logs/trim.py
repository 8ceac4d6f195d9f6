"""Trimming a flood.

Jupyter's server silently drops output above 3 MB or 3,000 messages in 3 s. What would pass that is left out
here instead, where it can be counted.
"""

import time
from collections import deque
from collections.abc import Callable

from monarch.logs.format import STDERR
from monarch.logs.merge import Block

BURST_BYTES = 1_500_000
BYTES_PER_SECOND = 200_000

_TAIL_LINES = 3
_TAIL_WIDTH = 500
_TAIL_BYTES = 300_000

Shown = tuple[int, Block]
"""With its descriptor."""


class Allowance:
    def __init__(self, share: float = 1.0, burst: float = BURST_BYTES, per_second: float = BYTES_PER_SECOND) -> None:
        self.burst, self._per_second = burst * share, per_second * share
        self._left, self._counted_at = self.burst, time.monotonic()

    def left(self) -> float:
        now = time.monotonic()
        self._left = min(self.burst, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        return self._left

    def spend(self, cost: float) -> None:
        self._left -= cost


def cost_of(block: Block) -> int:
    return len(block.text().encode()) + len(block.lines)  # In JSON a newline takes two bytes.


class Trimmer:
    """Passes the head of a flood, and later the count of what it left out and each rank's last lines."""

    def __init__(self, allowance: Allowance, locate: Callable[[], str]) -> None:
        """`locate` says where the whole output is."""
        self.left_out = 0
        self._allowance, self._locate = allowance, locate
        self._tails: dict[int, deque[tuple[int, int, Block]]] = {}

    def admit(self, descriptor: int, block: Block) -> list[Shown]:
        """The part of a block that there is room to show."""
        fits = 0
        if not self.left_out:
            cost, room = cost_of(block), self._allowance.left()
            if cost <= room:
                self._allowance.spend(cost)
                return [(descriptor, block)]
            text = block.text()
            head = text.rfind("\n", 0, int(len(text) * max(0, room) / cost)) + 1
            self._allowance.spend(cost * head / len(text))
            fits = text.count("\n", 0, head)
        self._leave_out(descriptor, block._replace(lines=block.lines[fits:]))
        return [(descriptor, block._replace(lines=block.lines[:fits]))] if fits else []

    def resume(self, is_last: bool) -> list[Shown]:
        """End the trimming, if there is room again or no more will come."""
        if not self.left_out or not (is_last or self._allowance.left() > self._allowance.burst / 2):
            return []
        lines = {position: (descriptor, block) for tail in self._tails.values() for position, descriptor, block in tail}
        tail, room = [], _TAIL_BYTES
        for position in sorted(lines, reverse=True):
            if (cost := cost_of(lines[position][1])) <= room:
                tail.append(lines[position])
                room -= cost
        self._allowance.spend(_TAIL_BYTES - room)
        count, self.left_out, self._tails = self.left_out - len(tail), 0, {}
        notice = Block((), [f"... {count:,} line{'s' * (count > 1)} left out; {self._locate()}"])
        return [(STDERR, notice)] * bool(count) + tail[::-1]

    def _leave_out(self, descriptor: int, block: Block) -> None:
        self.left_out += len(block.lines)
        last = block.lines[-_TAIL_LINES:]
        for position, line in enumerate(last, start=self.left_out - len(last)):
            if len(line) <= _TAIL_WIDTH:
                entry = (position, descriptor, block._replace(lines=[line]))
                for rank in block.ranks:
                    self._tails.setdefault(rank, deque(maxlen=_TAIL_LINES)).append(entry)


def where_in_log(command: str, problem: str) -> str:
    return f"the log could not save them ({problem})" if problem else f"to see all: {command}"
