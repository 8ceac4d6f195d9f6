"""What a cell has shown so far, for a front end that comes later and for redrawing after `clear_output`."""

from collections import deque

from monarch.logs.format import STDERR
from monarch.logs.merge import Block
from monarch.logs.trim import BURST_BYTES, cost_of
from monarch_kernel.protocol import Display
from monarch_kernel.transcript import Clear, Piece, without

_MOST_BYTES = 1.3 * BURST_BYTES
# Jupyter limits the bytes only of text, and the number of all messages.
_DISPLAY_DISCOUNT, _LEAST_BYTES = 20, 2500


class History:
    def __init__(self) -> None:
        self._pieces: deque[tuple[Piece, float]] = deque()
        self._size = 0.0
        self._forgotten = 0

    def add(self, piece: Piece) -> None:
        if isinstance(piece, Display) and piece.is_update:
            shown = [each for each, _ in self._pieces if isinstance(each, Display) and each.key == piece.key]
            for each in shown:
                each.bundles.update({rank: piece.bundles[rank] for rank in each.bundles.keys() & piece.bundles})
            return
        size = piece.size / _DISPLAY_DISCOUNT + _LEAST_BYTES if isinstance(piece, Display) else cost_of(piece[1])
        self._pieces.append((piece, size))
        self._size += size
        while self._size > _MOST_BYTES and len(self._pieces) > 1:
            oldest, size = self._pieces.popleft()
            self._size -= size
            self._forgotten += 1 if isinstance(oldest, Display) else len(oldest[1].lines)

    def clear(self, clear: Clear) -> bool:
        """Returns whether that removed anything."""
        before = self._pieces
        self._pieces = deque((left, size) for piece, size in before if (left := without(piece, clear)))
        self._size = sum(size for _, size in self._pieces)
        return self._pieces != before

    def pieces(self, where: str) -> list[Piece]:
        notice = (STDERR, Block((), [f"... {self._forgotten:,} earlier lines left out; {where}"]))
        return [notice] * bool(self._forgotten) + [piece for piece, _ in self._pieces]
