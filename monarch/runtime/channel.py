"""Channels: a port that any process can send to, and a receiver that reads from it in order."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from monarch.runtime import future as futures
from monarch.runtime.errors import SupervisionError
from monarch.runtime.future import Future
from monarch.runtime.messages import FAILED, PASSED_ON, THROWN
from monarch.runtime.node import Sink, local_node
from monarch.runtime.port import NO_RANK, Port
from monarch.runtime.serialize import Payload

_Item = tuple[int, int, Payload]
_Reader = tuple[Future[Any], Callable[[int, int, Payload], Any]]


class _Queue(Sink):
    """Pairs items with readers, each in the order in which they came."""

    def __init__(self) -> None:
        self._items: collections.deque[_Item] = collections.deque()
        self._readers: collections.deque[_Reader] = collections.deque()
        self._lock = threading.Lock()

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        if status != PASSED_ON:
            self._items.append((position, status, payload))
            self._pair()

    def read(self, load: Callable[[int, int, Payload], Any]) -> Future[Any]:
        future = futures.pending()
        self._readers.append((future, load))
        self._pair()
        return future

    def _pair(self) -> None:
        with self._lock:
            if not (self._items and self._readers):
                return
            item, (future, load) = self._items.popleft(), self._readers.popleft()
        futures.settle(future, functools.partial(load, *item))


class PortReceiver[T]:
    """The receiving end of a channel. It stays in the process that opened it."""

    def __init__(self, queue: _Queue, unranked: PortReceiver[Any] | None = None) -> None:
        self._queue, self._unranked = queue, unranked

    def recv(self) -> Future[T]:
        """The next item. Each call takes one, so after a timeout, wait on the same Future again."""
        future: Future[T] = self._queue.read(_load_ranked if self._unranked else _load)
        future.when_done(lambda: self)  # The channel stays open while somebody waits.
        return future

    def ranked(self) -> PortReceiver[tuple[int, T]]:
        """The same items as `(rank, value)`, where they are replies that `send` has routed here."""
        return PortReceiver(self._queue, self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PortReceiver stays in the process that opened its channel; send the Port instead")


class Channel[T]:
    @staticmethod
    def open(once: bool = False) -> tuple[Port[T], PortReceiver[T]]:
        """A port and its receiver. A port that is opened with `once` takes a single item."""
        node, queue = local_node(), _Queue()
        port: Port[T] = Port(node.address, node.add_sink(queue), is_once=once, return_undeliverable=True)
        receiver: PortReceiver[T] = PortReceiver(queue)
        weakref.finalize(receiver, node.sinks.pop, port.port_id, None).atexit = False
        return port, receiver

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[T], PortReceiver[tuple[int, T]]]:
        port, receiver = Channel[T].open(once)
        return port, receiver.ranked()


def _load(rank: int, status: int, payload: Payload) -> Any:
    if status == THROWN:
        raise payload.load().load()
    if status == FAILED:
        raise SupervisionError(payload.load())
    return payload.load()


def _load_ranked(rank: int, status: int, payload: Payload) -> tuple[int, Any]:
    value = _load(rank, status, payload)
    if rank == NO_RANK:
        raise ValueError("This item has no rank: it came from `port.send`, and is not the reply of an endpoint.")
    return rank, value
