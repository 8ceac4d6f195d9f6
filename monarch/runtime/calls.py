"""Waiting for replies, and turning them into values or errors."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from monarch.runtime import future as futures
from monarch.runtime.errors import ActorError, Raised, SupervisionError, group_ranks
from monarch.runtime.future import Future
from monarch.runtime.messages import FAILED, RAISED, RETURNED, Message, Ping
from monarch.runtime.node import Node, Sink, local_node, logger
from monarch.runtime.selector import name_ranks
from monarch.runtime.serialize import Payload
from monarch.runtime.shape import Extent, Point, Shape

# Ranks that fail together answer within this time, and their caller needs no early warning.
_TOGETHER_SECONDS = 0.2


class Target(NamedTuple):
    """What was called. `addresses` follows the order of the shape's ranks."""

    name: str
    shape: Shape
    addresses: tuple[str, ...]


class _Replies(Sink):
    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.target = node, target
        self.reply_id = node.add_sink(self)

    def check_ended(self) -> None:
        """Catch up on processes that ended before this sink was there to be told."""
        if self.node.ended:
            for address in self.target.addresses:
                if reason := self.node.ended.get(address):
                    self.proc_ended(address, reason)

    def ended_error(self, position: int, reason: str) -> SupervisionError:
        error = SupervisionError(f"{_failed(self.target)}, {_place(self.target, [position])} {reason}.")
        error.proc_ended = reason
        return error

    def close(self) -> None:
        self.node.sinks.pop(self.reply_id, None)
        self.node.ticking.discard(self)


class Gather(_Replies):
    """One future for all replies. It waits out ranks that raise, but fails at once if one cannot answer."""

    def __init__(self, node: Node, target: Target, combine: Callable[[list[Any]], Any]) -> None:
        self.future = futures.pending()
        self._combine = combine
        self._payloads: dict[int, Payload] = {}
        self._raised: list[int] = []
        super().__init__(node, target)

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        if status == FAILED:
            self.close()
            futures.settle(self.future, lambda: _outcome(self.target, position, status, payload))
            return
        self._payloads[position] = payload
        if status == RAISED:
            if not self._raised:
                self._first_raised_at = time.monotonic()
                self.node.ticking.add(self)
            self._raised.append(position)
        if len(self._payloads) == len(self.target.addresses):
            self.close()
            futures.settle(self.future, self._load)

    def proc_ended(self, address: str, reason: str) -> None:
        if address in self.target.addresses:
            position = self.target.addresses.index(address)
            if position not in self._payloads:
                self.close()
                futures.fail(self.future, self.ended_error(position, reason))

    def tick(self) -> None:
        # The others may be waiting for the rank that raised, in which case the call never ends.
        if time.monotonic() - self._first_raised_at >= _TOGETHER_SECONDS:
            self.node.ticking.discard(self)
            reports = _describe(self.target, self._load_raised())
            logger.error("Actor call %s is failing, with ranks yet to answer.\n%s", self.target.name, reports)

    def _load_raised(self) -> dict[int, Raised]:
        return {position: self._payloads[position].load() for position in sorted(self._raised)}

    def _load(self) -> Any:
        if self._raised:
            raise _actor_error(self.target, self._load_raised())
        payloads = self._payloads
        return self._combine([payloads[position].load() for position in range(len(payloads))])


class Each(_Replies):
    """A future for each rank, which fails or succeeds by itself."""

    def __init__(self, node: Node, target: Target) -> None:
        self.futures = [futures.pending() for _ in target.addresses]
        self._waiting = set(range(len(target.addresses)))
        super().__init__(node, target)

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        target = self.target
        futures.settle(self.futures[position], lambda: _outcome(target, position, status, payload))
        self._count(position)

    def proc_ended(self, address: str, reason: str) -> None:
        if address in self.target.addresses:
            position = self.target.addresses.index(address)
            futures.fail(self.futures[position], self.ended_error(position, reason))
            self._count(position)

    def _count(self, position: int) -> None:
        self._waiting.discard(position)
        if not self._waiting:
            self.close()


def request(target: Target, make: Callable[[str, int, int], Message]) -> Future[None]:
    """Send a runtime message, made from (reply address, reply id, position), and wait for every answer."""
    node = local_node()
    gather = Gather(node, target, lambda _: None)
    gather.check_ended()
    for position, address in enumerate(target.addresses):
        node.send(address, make(node.address, gather.reply_id, position))
    return gather.future


def ping(target: Target) -> Future[None]:
    """Done once each process has received everything that this one sent it before."""
    return request(target, Ping)


def single(name: str, address: str) -> Target:
    return Target(name, Shape.whole(Extent([], [])), (address,))


def _outcome(target: Target, position: int, status: int, payload: Payload) -> Any:
    if status == RETURNED:
        return payload.load()
    if status == RAISED:
        raise _actor_error(target, {position: payload.load()})
    raise SupervisionError(f"{_failed(target)}, {_place(target, [position])}: {payload.load()}")


def _failed(target: Target) -> str:
    return f"Endpoint call {target.name}() failed"


def _place(target: Target, positions: Sequence[int]) -> str:
    """Ranks as numbered in the whole mesh, which a slice of it does not change."""
    return name_ranks(target.shape.ranks[position] for position in positions)


def _describe(target: Target, raised: dict[int, Raised]) -> str:
    heading = "Traceback of where the remote call failed (most recent call last):"
    groups = group_ranks((position, each.report) for position, each in raised.items())
    return "\n".join(
        f"On {_place(target, positions)}:\n{report.replace('Traceback (most recent call last):', heading)}"
        for report, positions in groups.items()
    )


def _actor_error(target: Target, raised: dict[int, Raised]) -> ActorError:
    message = f"Actor call {target.name} failed.\n{_describe(target, raised)}"
    points = [Point(position, target.shape.extent) for position in raised]
    return ActorError(next(iter(raised.values())).load(), message, points)
