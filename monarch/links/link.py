"""A stream of chunks between two gateways that loses, repeats and reorders none, whatever its packets do.

A connection that breaks drops what it held, and a link may change its route. So chunks are numbered and kept until
they are acknowledged. A receiver takes only the next one. If it sees a gap it says so, and the sender begins a new
round, in which it sends again all that is not acknowledged.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from monarch.links.packet import ASK, DATA, TELL, Counts

_WINDOW = 16 << 20
_TELL_EVERY = 1 << 20
_COST_OF_A_CHUNK = 200


class Link:
    def __init__(self, transmit: Callable[[int, Counts, bytes], None], take: Callable[[memoryview], object]) -> None:
        self._transmit, self._take = transmit, take
        self._waiting: deque[Iterator[bytes]] = deque()
        self._unacknowledged: deque[bytes] = deque()
        self._in_flight = self._sent = self._taken = self._untold = self._missed_in = 0
        self._round = 1

    def send(self, chunks: Iterable[bytes]) -> None:
        """The chunks are read only as the receiver keeps up."""
        self._waiting.append(iter(chunks))
        self._fill_window()

    def receive(self, kind: int, counts: Counts, data: memoryview) -> None:
        if kind not in (DATA, ASK, TELL) or counts.taken > self._sent:  # The other end cannot have sent this.
            return
        while self._sent - len(self._unacknowledged) < counts.taken:
            self._in_flight -= len(self._unacknowledged.popleft()) + _COST_OF_A_CHUNK
        if counts.missed_in == self._round:
            self.send_again()
        is_new_gap = counts.number > self._taken and counts.round > self._missed_in
        if is_new_gap:
            self._missed_in = counts.round
        elif kind == DATA and counts.number == self._taken:
            self._taken += 1
            self._untold += len(data) + _COST_OF_A_CHUNK
            self._take(data)
        if is_new_gap or kind == ASK or self._untold >= _TELL_EVERY:
            self._put(TELL, self._sent)
        self._fill_window()

    def tick(self) -> None:
        """Find out whether the last chunks were lost, which no later one would show."""
        if self._unacknowledged:
            self._put(ASK, self._sent)

    def send_again(self) -> None:
        self._round += 1
        for number, chunk in enumerate(self._unacknowledged, self._sent - len(self._unacknowledged)):
            self._put(DATA, number, chunk)

    def _fill_window(self) -> None:
        while self._waiting and self._in_flight < _WINDOW:
            if (chunk := next(self._waiting[0], None)) is None:
                self._waiting.popleft()
                continue
            self._unacknowledged.append(chunk)
            self._in_flight += len(chunk) + _COST_OF_A_CHUNK
            self._sent += 1
            self._put(DATA, self._sent - 1, chunk)

    def _put(self, kind: int, number: int, data: bytes = b"") -> None:
        self._untold = 0
        self._transmit(kind, Counts(number, self._taken, self._round, self._missed_in), data)
