"""Ports: addresses to which any process can send a stream of values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from monarch.runtime.context import context
from monarch.runtime.errors import Raised
from monarch.runtime.messages import PASSED_ON, RETURNED, THROWN
from monarch.runtime.node import Sink, local_node, logger
from monarch.runtime.serialize import Payload, dump

NO_RANK = -1


@dataclass(unsafe_hash=True)
class Port[T]:
    """The sending end of a channel, or the way to answer a call. It can be sent to any actor."""

    address: str
    port_id: int
    rank: int = NO_RANK
    is_once: bool = field(default=False, compare=False)
    return_undeliverable: bool = field(default=False, compare=False)
    """Whether to log a warning if the receiver's process has ended."""
    is_used: bool = field(default=False, compare=False, repr=False)

    def send(self, obj: T) -> None:
        """Send without waiting. It stays in order with all else that this process sends to that one."""
        self._put(RETURNED, dump(obj))

    def exception(self, e: Exception) -> None:
        """Make the receiver raise this error, as it is."""
        self._put(THROWN, dump(Raised.of(e)))

    def pass_on(self, rank: int, payload: Payload) -> None:
        """From the receiving thread: deliver a rank's reply, which is still serialised."""
        node, rank = local_node(), rank if self.rank == NO_RANK else self.rank
        if self.address != node.address:
            node.reply(self.address, self.port_id, rank, RETURNED, payload)
        elif sink := node.sinks.get(self.port_id):
            sink.deliver(rank, RETURNED, payload)

    def close(self) -> None:
        """In the process that opened the port: drop whatever else arrives."""
        local_node().sinks.pop(self.port_id, None)

    def _put(self, status: int, payload: Payload) -> None:
        if self.is_once and self.is_used:
            raise RuntimeError("This port was opened with once=True, and has already been used.")
        self.is_used = True
        node = local_node()
        if self.return_undeliverable and (reason := node.ended.get(self.address)):
            self.return_undeliverable = False
            logger.warning("Messages to a port are undeliverable: the process of its receiver %s.", reason)
        node.reply(self.address, self.port_id, self.rank, status, payload)


class ResponsePort[T](Port[T]):
    """If it is passed on to another actor, the caller learns of that, and does not wait once that one has ended."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_over, (self.address, self.port_id, self.rank)


class NoPort[T](Port[T]):
    """Stands in for the response port of a broadcast."""

    def __init__(self) -> None:
        super().__init__("", 0)

    def send(self, obj: T) -> None:
        pass

    def exception(self, e: Exception) -> None:
        raise e  # As nobody can receive it, it fails the actor.

    def pass_on(self, rank: int, payload: Payload) -> None:
        pass


def _take_over(address: str, port_id: int, rank: int) -> ResponsePort[Any]:
    actor, node = context().actor_instance, local_node()
    if actor.life:
        actor.life.callers.add(address)
        node.reply(address, port_id, rank, PASSED_ON, dump((node.address, actor.actor_id)))
    return ResponsePort(address, port_id, rank)


class _Receiver(Sink):
    def __init__(self, take: Callable[[Payload], object]) -> None:
        self._take = take

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        self._take(payload)


def open_port[T](take: Callable[[Payload], object]) -> Port[T]:
    """A port whose values go to `take`, which runs on the receiving thread and must not block."""
    node = local_node()
    return Port(node.address, node.add_sink(_Receiver(take)))
