"""A process's encrypted sockets, read from its selector loop."""

import functools
import logging
import selectors
from collections.abc import Callable

import zmq

from monarch.links import curve, packet
from monarch.links.curve import Socket

logger = logging.getLogger("monarch")

TICK_SECONDS = 0.5

_REDIAL_TICKS = 6
_MOST_AT_ONCE = 64
_EVENTS, _READABLE, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)
_send = zmq.backend.Socket.send


class Wires:
    """ZeroMQ's descriptor signals only a change, and sending can use that up. So `read` follows each wait and send."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self.context: zmq.Context[Socket] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, self.context.get(zmq.SOCKET_LIMIT) // 4)
        self.unread: set[Socket] = set()
        self._selector = selector
        self._readers: dict[Socket, Callable[[], object]] = {}

    def add(self, socket: Socket, read_one: Callable[[], object]) -> None:
        self._readers[socket] = read_one
        self._selector.register(socket.fileno(), selectors.EVENT_READ, functools.partial(self.unread.add, socket))
        self.unread.add(socket)

    def remove(self, socket: Socket, linger: float = 0) -> None:
        del self._readers[socket]
        self._selector.unregister(socket.fileno())
        socket.close(int(linger * 1000))

    def send(self, socket: Socket, frame: bytes, to: bytes | None = None) -> None:
        if to:
            _send(socket, to, _MORE)
        _send(socket, frame)
        self.unread.add(socket)

    def read(self) -> None:
        """A socket that has much stays `unread`, so that it holds up nothing else."""
        sockets = list(self.unread)
        self.unread.clear()
        for socket in sockets:
            for _ in range(_MOST_AT_ONCE):
                if socket not in self._readers or not socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    break
                try:
                    self._readers[socket]()
                except Exception:  # One bad packet must not end the process, which serves other hosts too.
                    logger.exception("A packet or message could not be handled")
            else:
                self.unread.add(socket)

    def close(self, linger: float) -> None:
        for socket in list(self._readers):
            self.remove(socket, linger)
        self.context.term()


class Dial:
    """A connection to a worker, for one of its hosts. If it falls silent, it is made again."""

    def __init__(self, wires: Wires, endpoint: str, key: bytes, take: Callable[[bytes], object]) -> None:
        self.silence = 0
        """In ticks, so that a pause of this process's own does not count."""
        self.has_answered = False
        self._wires, self._endpoint, self._key, self._take = wires, endpoint, key, take
        self._connect()

    @property
    def is_up(self) -> bool:
        return self.has_answered and self.silence < _REDIAL_TICKS

    def send(self, frame: bytes) -> None:
        self._wires.send(self._socket, frame)

    def tick(self) -> None:
        self.silence += 1
        # TCP would wait twice as long after each loss, and never recovers once a router has forgotten it.
        if self.silence % _REDIAL_TICKS == 0:
            self.close()
            self._connect()

    def close(self) -> None:
        self._wires.remove(self._socket)

    def _connect(self) -> None:
        self._socket = curve.dial(self._wires.context, self._key)
        self._socket.ipv6 = "[" in self._endpoint
        self._socket.connect(self._endpoint)
        self._wires.add(self._socket, self._read)

    def _read(self) -> None:
        frame = self._socket.recv()
        if frame[0] != packet.GONE:
            self.silence, self.has_answered = 0, True
        self._take(frame)
