"""An owner's watch over a mesh of actors that it has spawned."""

from collections.abc import Callable
from typing import Any

from monarch.runtime import future as futures
from monarch.runtime.context import Origin, actor_id_of
from monarch.runtime.errors import MeshFailure, failure_report
from monarch.runtime.future import Future
from monarch.runtime.messages import FAILED, Stop, was_stopped
from monarch.runtime.node import Node, Sink
from monarch.runtime.ownership import Owner
from monarch.runtime.serialize import Payload


class Supervision(Sink):
    """Hears once of each actor's end, from the actor or from its proc's agent, and passes failures on."""

    def __init__(
        self, node: Node, mesh: Any, mesh_id: str, origin: Origin, owner: Owner, tell: Callable[[MeshFailure], None]
    ) -> None:
        self._node, self._mesh, self._mesh_id, self._origin = node, mesh, mesh_id, origin
        self._owner, self._tell = owner, tell
        self._living = dict(enumerate(origin.shape.ranks))
        self._ended: Future[None] = futures.pending()
        owner.others[self] = self.stop
        self.reply_id = node.add_sink(self)
        for address in node.ended.keys() & set(origin.procs):
            self.proc_ended(address, node.ended[address])

    def stop(self, reason: str) -> Future[None]:
        for rank in list(self._living.values()):
            self._node.send(self._origin.procs[rank], Stop(self._mesh_id, rank, reason))
        return self._ended

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        cause = actor_id_of(self._mesh_id, self._origin.shape.ranks[position])
        self._end(position, cause, payload.load() if status == FAILED else None)

    def proc_ended(self, address: str, reason: str) -> None:
        origin = self._origin
        for position in [position for position, rank in list(self._living.items()) if origin.procs[rank] == address]:
            report = None if was_stopped(reason) else failure_report(origin.path(position), f"Its process {reason}.")
            self._end(position, address, report)

    def _end(self, position: int, cause: str, report: str | None) -> None:
        if self._living.pop(position, None) is None:
            return
        if report is not None:
            self._tell(MeshFailure(self._mesh, self._mesh_id, position, report, cause))
        if not self._living:
            self._node.sinks.pop(self.reply_id, None)
            self._owner.others.pop(self, None)
            futures.settle(self._ended, lambda: None)
