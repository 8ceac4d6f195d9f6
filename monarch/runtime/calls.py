"""Waiting for replies, and turning them into values or errors."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from monarch.runtime import future as futures
from monarch.runtime.context import actor_id_of
from monarch.runtime.errors import ActorError, Raised, SupervisionError, group_ranks
from monarch.runtime.faults import Claim
from monarch.runtime.future import Future
from monarch.runtime.messages import FAILED, PASSED_ON, RAISED, RETURNED, THROWN, Message, Ping
from monarch.runtime.node import Node, Sink, local_node, logger
from monarch.runtime.port import Port
from monarch.runtime.selector import name_ranks
from monarch.runtime.serialize import Payload, dump_call
from monarch.runtime.shape import ONE_PLACE, Point, Shape

# Ranks that fail together answer within this time, and their caller needs no early warning.
_TOGETHER_SECONDS = 0.2


Combine = Callable[[dict[int, Any]], Any]
"""Makes a call's result from the values by position, which are in their order of arrival."""


class Target(NamedTuple):
    """What was called. `addresses` follows the order of the shape's ranks."""

    name: str
    shape: Shape
    addresses: tuple[str, ...]
    mesh_id: str = ""


class Replies(Sink):
    """Gets exactly one outcome for each position that it waits for: a reply, or word that none will come."""

    def __init__(self, node: Node, target: Target, positions: Iterable[int]) -> None:
        self.node, self.target = node, target
        self._waiting = set(positions)
        self._delegates: tuple[tuple[int, str, str], ...] = ()
        self.reply_id = node.add_sink(self)

    def take(self, position: int, status: int, payload: Payload) -> None:
        raise NotImplementedError

    def lose(self, position: int, cause: str, error: SupervisionError) -> None:
        raise NotImplementedError

    def check_ended(self) -> None:
        """Catch up on processes that ended before this sink was there to be told."""
        if not self.node.ended.keys().isdisjoint(self.target.addresses):
            for address in self.target.addresses:
                if reason := self.node.ended.get(address):
                    self.proc_ended(address, reason)

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        if status == FAILED:
            self._actor_lost(position, self._actor_at(position), payload.load())
        elif status == PASSED_ON:
            address, actor_id = payload.load()
            self._delegates += ((position, address, actor_id),)
            self.node.watch(address)
            if reason := self.node.ended.get(address):
                self.proc_ended(address, reason)
        elif self._arrive(position):
            self.take(position, status, payload)

    def actor_ended(self, actor_id: str, report: str) -> None:
        if self._delegates or actor_id.startswith(self.target.mesh_id):
            for position, _, holder in self._holders():
                if holder == actor_id:
                    self._actor_lost(position, actor_id, report)

    def proc_ended(self, address: str, reason: str) -> None:
        if self._delegates or address in self.target.addresses:
            for position, holder, actor_id in self._holders():
                if holder == address and self._arrive(position):
                    is_own = address == self.target.addresses[position]
                    who = "" if is_own else f" passed its response port to {actor_id}, whose process"
                    error = SupervisionError(f"{self._failed(position)}{who} {reason}.")
                    error.proc_ended = reason
                    self.lose(position, address, error)

    def close(self) -> None:
        self.node.sinks.pop(self.reply_id, None)
        self.node.ticking.discard(self)

    def _arrive(self, position: int) -> bool:
        try:
            self._waiting.remove(position)
        except KeyError:
            return False
        if not self._waiting:
            self.close()
        return True

    def _holders(self) -> list[tuple[int, str, str]]:
        """Who could still answer for each position, by address and actor."""
        called = [(at, self.target.addresses[at], self._actor_at(at)) for at in self._waiting.copy()]
        return [*called, *self._delegates]

    def _actor_at(self, position: int) -> str:
        return actor_id_of(self.target.mesh_id, self.target.shape.ranks[position])

    def _actor_lost(self, position: int, actor_id: str, report: str) -> None:
        if self._arrive(position):
            self.lose(position, actor_id, SupervisionError(f"{self._failed(position)}: {report}"))

    def _failed(self, position: int) -> str:
        return f"Endpoint call {self.target.name}() failed, {_place(self.target, [position])}"


class Gather(Replies):
    """One future for all replies. It waits out ranks that raise, but fails at once if one cannot answer."""

    def __init__(self, node: Node, target: Target, positions: Sequence[int], combine: Combine) -> None:
        self.future = futures.pending()
        self._positions, self._combine = positions, combine
        self._payloads: dict[int, Payload] = {}
        self._raised: dict[int, int] = {}
        self._claim: Claim | None = None
        super().__init__(node, target, positions)

    def take(self, position: int, status: int, payload: Payload) -> None:
        if self._claim:
            return
        self._payloads[position] = payload
        if status != RETURNED:
            if not self._raised and self._waiting:
                self._first_raised_at = time.monotonic()
                self.node.ticking.add(self)
            self._raised[position] = status
        if len(self._payloads) == len(self._positions):
            load = functools.partial(_load, self.target, self._payloads, self._raised, self._combine)
            futures.settle(self.future, load)

    def lose(self, position: int, cause: str, error: SupervisionError) -> None:
        self.node.ticking.discard(self)
        self._claim = self._claim or Claim(self.node)
        self._claim.add(cause)
        futures.settle(self.future, functools.partial(self._claim.receive, error))

    def tick(self) -> None:
        # The others may be waiting for the rank that raised, in which case the call never ends.
        if time.monotonic() - self._first_raised_at >= _TOGETHER_SECONDS:
            self.node.ticking.discard(self)
            reports = _describe(self.target, {at: self._payloads[at].load() for at in sorted(self._raised)})
            logger.error("Actor call %s is failing, with ranks yet to answer.\n%s", self.target.name, reports)


class Each(Replies):
    """A future for each rank, which fails or succeeds by itself. They are in rank order, or in order of arrival."""

    def __init__(self, node: Node, target: Target, by_arrival: bool) -> None:
        self.futures = [futures.pending() for _ in target.addresses]
        self._arrivals = itertools.count() if by_arrival else None
        self._claim: Claim | None = None
        super().__init__(node, target, range(len(target.addresses)))

    def take(self, position: int, status: int, payload: Payload) -> None:
        self._settle(position, functools.partial(_outcome, self.target, position, status, payload))

    def lose(self, position: int, cause: str, error: SupervisionError) -> None:
        self._claim = self._claim or Claim(self.node)
        self._claim.add(cause)
        self._settle(position, functools.partial(self._claim.receive, error))

    def _settle(self, position: int, produce: Callable[[], Any]) -> None:
        futures.settle(self.futures[next(self._arrivals) if self._arrivals else position], produce)


class Forward(Replies):
    """Passes each rank's outcome on to a port, so that its reader also hears of a rank that has died."""

    def __init__(self, node: Node, target: Target, positions: Sequence[int], port: Port[Any]) -> None:
        self._port = port
        super().__init__(node, target, positions)

    def take(self, position: int, status: int, payload: Payload) -> None:
        if status != RETURNED:
            payload = dump_call(_outcome, self.target, position, status, payload)
        self._port.pass_on(position, payload)

    def lose(self, position: int, cause: str, error: SupervisionError) -> None:
        self._port.pass_on(position, dump_call(_receive, cause, error))


def ask_agent(agent: str, make: Callable[[str, int], Message]) -> Future[Any]:
    """Send a request that is made from the address and id for its reply. It fails if the agent ends first."""
    node = local_node()
    gather = Gather(node, single("host agent", agent), [0], only)
    gather.check_ended()
    node.send(agent, make(node.address, gather.reply_id))
    return gather.future


def ask(name: str, port: Port[tuple[Port[Any], Any]], question: object) -> Future[Any]:
    """Send a port a question, with a port for the answer. It fails if the port's process ends first."""
    node = local_node()
    gather = Gather(node, single(name, port.address), [0], only)
    gather.check_ended()
    port.send((Port(node.address, gather.reply_id, 0), question))
    return gather.future


def ping(target: Target, group: str) -> Future[None]:
    """Done once each proc is set up, and has received everything that this process sent it before."""
    node = local_node()
    gather = Gather(node, target, range(len(target.addresses)), lambda _: None)
    gather.check_ended()
    for position, address in enumerate(target.addresses):
        node.send(address, Ping(group, node.address, gather.reply_id, position))
    return gather.future


def single(name: str, address: str) -> Target:
    return Target(name, ONE_PLACE, (address,))


def only(values: dict[int, Any]) -> Any:
    return values.popitem()[1]


def _load(target: Target, payloads: dict[int, Payload], raised: dict[int, int], combine: Combine) -> Any:
    if not raised:
        return combine({position: payload.load() for position, payload in payloads.items()})
    errors: dict[int, Raised] = {position: payloads[position].load() for position in sorted(raised)}
    if RAISED in raised.values():
        raise _actor_error(target, errors)
    raise errors[min(errors)].load()


def _outcome(target: Target, position: int, status: int, payload: Payload) -> Any:
    if status == RETURNED:
        return payload.load()
    if status == THROWN:
        raise payload.load().load()
    raise _actor_error(target, {position: payload.load()})


def _receive(cause: str, error: SupervisionError) -> None:
    claim = Claim(local_node())
    claim.add(cause)
    claim.receive(error)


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
