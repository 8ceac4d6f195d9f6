"""On a rank: passing tensors from the engine to an actor in the same process.

The call goes from the client straight to the actor, so it keeps its order among that client's other calls. Loading
its arguments then waits until the engine has reached the same point of the program.
"""

import asyncio
import collections
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from monarch.runtime import calls
from monarch.runtime import future as futures
from monarch.runtime.calls import Target
from monarch.runtime.context import context
from monarch.runtime.dispatch import local_dispatcher
from monarch.runtime.errors import ActorError, Raised, SupervisionError
from monarch.runtime.future import Future
from monarch.runtime.node import local_node
from monarch.runtime.serialize import NotYet, Payload
from monarch.tensor import functions, slots
from monarch.tensor.failure import Failure, Poisoned, require_sound
from monarch.tensor.interpreter import Action, Interpreter
from monarch.tensor.layout import Layout, with_copied_storage

_CHECK_SECONDS = 0.2
_EXITED = "The tensor engine exited before it had computed the arguments."

_lock = threading.Lock()
_boxes: dict[tuple[str, int], dict[int, Future[Any]]] = collections.defaultdict(dict)
"""By engine and rank, and then by ticket."""
_closed: set[tuple[str, int]] = set()


@dataclass
class HandOver(Action):
    inputs: tuple[Layout, ...]
    sharing: tuple[int, ...]
    """For each input, the first that has the same storage."""
    writes: tuple[int, ...] = field()

    def run(self, rank: Interpreter, values: list[Any], ticket: int) -> Sequence[Any]:
        box = _box((rank.engine, rank.rank), ticket)
        try:
            require_sound(values)
            tensors = self._copy(values)
        except (Poisoned, RuntimeError) as error:
            failure = rank.failure_of(error)
            futures.settle(box, failure.throw)
            self._note(rank, failure)
            raise Poisoned(failure) from None
        futures.settle(box, lambda: tensors)
        return [None]

    def _note(self, rank: Interpreter, failure: Failure) -> None:
        rank.deliver(failure)

    def _copy(self, values: list[torch.Tensor]) -> list[torch.Tensor]:
        """Arguments are values, except those that the endpoint is declared to change. Views stay tied."""
        counts, lent = collections.Counter(self.sharing), {self.sharing[at] for at in self.writes}
        wholes = {first: values[first] for first in lent}
        for first in counts.keys() - lent:
            if counts[first] > 1:
                wholes[first] = with_copied_storage(values[first])
        return [
            layout.on(wholes[first]).detach() if first in wholes else layout.on(values[first]).clone()
            for layout, first in zip(self.inputs, self.sharing, strict=True)
        ]


@dataclass
class CallEndpoint(HandOver):
    """The actor's reply comes to this process, under the ticket, and becomes distributed tensors."""

    target: Target
    positions: dict[int, int]
    expected: Any

    def run(self, rank: Interpreter, values: list[Any], ticket: int) -> Sequence[Any]:
        node, target, position = local_node(), self.target, self.positions[rank.rank]
        reply_id = reply_id_of(ticket, position)
        node.sinks[reply_id] = gather = calls.Gather(node, target, [position], calls.only)
        try:
            if report := local_dispatcher().has_ended(target.mesh_id, target.shape.ranks[position]):
                raise SupervisionError(f"Endpoint call {target.name}() failed: {report}")
            super().run(rank, values, ticket)
            while not futures.is_done_within(gather.future, _CHECK_SECONDS):
                if rank.is_closed:
                    raise RuntimeError(_EXITED)
            result = gather.future.get()
        except ActorError as error:
            raised = Raised.of(error.exception)._replace(report=str(error))
            failure = rank.failed[rank.site] = Failure(rank.rank, rank.site, rank.batch, raised)
            raise Poisoned(failure) from None
        finally:
            del node.sinks[reply_id]
            gather.close()
        return functions.take_results(rank, self.expected, result)

    def _note(self, rank: Interpreter, failure: Failure) -> None:
        """The failure goes on into the results, so nobody has received it yet."""


def reply_id_of(ticket: int, position: int) -> int:
    """Negative, unlike the ids that the process gives out itself."""
    return -(ticket << 32 | position)


def take(engine: str, ranks: dict[str, int] | None, ticket: int, may_defer: bool, payload: Payload) -> Any:
    """Load a payload with this rank's tensors. Without `ranks`, the procs are all in this process."""
    place = (engine, ranks[local_node().address] if ranks else context().actor_instance.place.rank)
    box = _box(place, ticket)
    if may_defer and not box.done() and asyncio._get_running_loop():
        raise NotYet(futures.all_done([box]))  # The engine may be waiting for another task of this loop.
    futures.block_on(box)
    with _lock:
        _boxes[place].pop(ticket, None)
    return slots.load(payload, box.get())


def close(engine: str, rank: int) -> None:
    """Fail the calls whose tensors will never come."""
    with _lock:
        _closed.add((engine, rank))
        waiting = list(_boxes[engine, rank].values())
    for box in waiting:
        futures.fail(box, RuntimeError(_EXITED))


def _box(place: tuple[str, int], ticket: int) -> Future[Any]:
    with _lock:
        box = _boxes[place].setdefault(ticket, futures.pending())
        if place in _closed:
            futures.fail(box, RuntimeError(_EXITED))
        return box
