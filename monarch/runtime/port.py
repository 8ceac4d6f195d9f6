"""Ports: addresses to which any process can send a stream of values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from monarch.runtime.messages import RETURNED
from monarch.runtime.node import Sink, local_node
from monarch.runtime.serialize import Payload, dump

T = TypeVar("T")


@dataclass(frozen=True)
class Port(Generic[T]):
    address: str
    port_id: int

    def send(self, value: T) -> None:
        """Send without waiting. It stays in order with all else that this process sends to that one."""
        local_node().reply(self.address, self.port_id, 0, RETURNED, dump(value))

    def close(self) -> None:
        """In the process that opened the port: drop whatever else arrives."""
        local_node().sinks.pop(self.port_id, None)


class _Receiver(Sink):
    def __init__(self, take: Callable[[Payload], object]) -> None:
        self._take = take

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        self._take(payload)


def open_port(take: Callable[[Payload], object]) -> Port[T]:
    """A port whose values go to `take`, which runs on the receiving thread and must not block."""
    node = local_node()
    return Port(node.address, node.add_sink(_Receiver(take)))
