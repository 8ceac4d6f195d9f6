"""Receiving procs' output from their agent."""

from collections.abc import Callable

from monarch.runtime.messages import Output, OutputTaken
from monarch.runtime.node import Node

_ACKNOWLEDGE_EVERY = 256 << 10


class Listeners:
    """The takers of output in one process. Each must pass every message to `acknowledge` when done with it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.takers: dict[int, Callable[[Output], object]] = {}
        self._unacknowledged: dict[str, int] = {}
        node.handlers[Output] = lambda output: self.takers.get(output.listener_id, self.acknowledge)(output)

    def add(self, take: Callable[[Output], object]) -> int:
        """`take` runs on the receiving thread, and must not block."""
        listener_id = self._node.new_id()
        self.takers[listener_id] = take
        return listener_id

    def acknowledge(self, output: Output) -> None:
        size = self._unacknowledged.pop(output.agent, 0) + output.size
        if size < _ACKNOWLEDGE_EVERY:
            self._unacknowledged[output.agent] = size
        else:
            self._node.send(output.agent, OutputTaken(self._node.address, size))
