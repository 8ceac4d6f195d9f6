"""The client's side of the engine of one mesh of procs, which all its slices share."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from monarch.runtime import actor_mesh
from monarch.runtime import future as futures
from monarch.runtime.context import current_owner
from monarch.runtime.errors import SupervisionError
from monarch.runtime.future import Future
from monarch.runtime.ipython import interactive_shell
from monarch.runtime.node import Sink, local_node
from monarch.runtime.shape import Extent, Point, Shape
from monarch.tensor.exchanges import Introduce
from monarch.tensor.failure import Failure, RemoteException
from monarch.tensor.interpreter import ANSWER, Action
from monarch.tensor.outbox import Outbox, Team
from monarch.tensor.sites import site_of
from monarch.tensor.state import active
from monarch.tensor.worker import Worker

_SECONDS_AT_EXIT = 3.0

storage_ids = itertools.count(ANSWER + 1)

_engines: dict[tuple[tuple[str, ...], str], Engine] = {}
_creating = threading.RLock()


class Engine(Sink):
    def __init__(self, procs: tuple[str, ...], group: str, root: Extent) -> None:
        self.procs, self.group = procs, group
        self.id = actor_mesh.new_actor_id("tensor engine")
        self.ended: str | None = None
        """Why it takes no more work."""
        self.meshes: dict[Any, Any] = {}
        self._node = node = local_node()
        self._is_introduced = self._has_exited = False
        everyone = Shape.whole(root)
        living = self._living()
        if not living:
            raise RuntimeError(f"These procs have ended: rank 0 {node.ended[procs[0]]}. Spawn new ones.")
        place = everyone if len(living) == len(procs) else everyone.take(living)
        arguments = (self.id, node.address, [_gpu_of(Point(rank, root)) for rank in everyone.ranks])
        self._owned = actor_mesh.spawn(self.id, Worker, (arguments, {}), place, procs, group=group, is_owned=True)
        self.outbox = Outbox(actor_mesh.reference(self.id, Worker, everyone, procs))
        self.everyone = self.outbox.team(everyone.ranks)
        self._sink_id = node.add_sink(self)
        node.on_close.append(self._at_exit)
        self._owner = current_owner()
        self._owner.others[self] = self._stop_with_owner

    def issue(
        self, team: Team, code: bytes, reads: Sequence[int], outputs: Sequence[int], extra: Any, load: int = 1
    ) -> None:
        """`load` is the work, or the data, in units of a small operation."""
        if self.ended:
            raise RuntimeError(self.ended)
        instruction = (code, site_of(sys._getframe(2)), reads, outputs, extra)
        if active.recording:
            active.recording.add(self, team, instruction)
        self.outbox.put(team, instruction, load)

    def ask(self, team: Team, action: Action | bytes, reads: Sequence[int], extra: Any = None) -> list[Future[Any]]:
        """Each rank's answer, once it has done all that was issued before. A `Failure` is an answer."""
        if self.ended:
            raise RuntimeError(self.ended)
        code = action if isinstance(action, bytes) else action.encode()
        return self.outbox.flush(team, (code, site_of(sys._getframe(1)), reads, (ANSWER,), extra))

    def introduce_ranks(self) -> None:
        """Before the first collective. It waits for the ranks to start, but not for their work."""
        if not self._is_introduced and not self.ended:
            replies = map(futures.block_on, self.everyone.workers.port_id.call_each())
            ids = [0 if reply.exception() else reply.get() for reply in replies]
            self.outbox.put(self.everyone, (Introduce().encode(), "", (), (), list(zip(self.procs, ids, strict=True))))
            self._is_introduced = True

    def exit(self) -> None:
        if self._has_exited:
            return
        self._has_exited = True
        try:
            failure = None if self.ended else self._finish(None)
        finally:  # Also after Ctrl-C, which is how to leave a function that never returns.
            self._end("its exit() was called")
            self.everyone.workers.close.call_each()
            stopped = self._owned.stop("the tensor engine has exited")
        futures.block_on(stopped)
        if failure:
            failure.throw()

    def before_procs_stop(self) -> None:
        if not self.ended:
            self.outbox.flush()
            self._end("its procs were stopped")

    def proc_ended(self, address: str, reason: str) -> None:
        if address in self.procs and not self._living():
            self._end(f"rank {self.procs.index(address)}, the last of its procs, {reason}")

    def _stop_with_owner(self, reason: str) -> Future[None]:
        self._end(reason)
        return futures.finished(None)

    def _living(self) -> list[int]:
        return [rank for rank, proc in enumerate(self.procs) if proc not in self._node.ended]

    def _finish(self, timeout: float | None) -> Failure | None:
        """Wait for all work. Returns the first failure that nobody has received."""
        self.outbox.flush()
        replies = self.outbox.team(tuple(self._living())).workers.failures.call_each()
        done = futures.all_done(replies)
        (futures.block_on(done) if timeout is None else done).get(timeout)
        reports = [reply.get() for reply in replies if not reply.exception()]
        unseen = [
            failure
            for failures, _ in reports
            for failure in failures
            if all(delivered.get(failure.site, 0) < failure.batch for _, delivered in reports)
        ]
        return min(unseen, key=lambda failure: failure.batch, default=None)

    def _at_exit(self) -> None:
        """A script that has run to its end waits for the ranks, whose last work may be to save its results."""
        if not self.ended:
            is_hurried = interactive_shell() or hasattr(sys, "last_value")
            try:
                with contextlib.suppress(TimeoutError, KeyboardInterrupt):
                    if failure := self._finish(_SECONDS_AT_EXIT if is_hurried else None):
                        failure.throw()
            except (RemoteException, SupervisionError) as error:
                print(f"An operation on distributed tensors failed, and nobody fetched it.\n{error}", file=sys.stderr)
            self._end("the program is ending")
        self.outbox.join()

    def _end(self, cause: str) -> None:
        self.ended = self.ended or (
            f"This mesh's tensor engine has ended: {cause}. Its tensors are gone. "
            "Activate a live mesh, or `monarch.no_mesh` for local tensors."
        )
        self._node.sinks.pop(self._sink_id, None)
        self._owner.others.pop(self, None)
        self.outbox.close()
        if _engines.get((self.procs, self.group)) is self:
            del _engines[self.procs, self.group]


def engine_of(procs: tuple[str, ...], group: str, root: Extent) -> Engine:
    with _creating:
        if (procs, group) not in _engines:
            _engines[procs, group] = Engine(procs, group, root)
        return _engines[procs, group]


def live_engines() -> list[Engine]:
    return list(_engines.values())


def _gpu_of(point: Point) -> int:
    """The last dimension is the one within a host."""
    label = next((each for each in ("gpus", "gpu") if each in point), None)
    return point[label or point.extent.labels[-1]] if len(point) else 0


def _forget_in_child() -> None:
    for engine in live_engines():
        engine.ended = "Distributed tensors belong to the process that made them, not to its forks."
    _engines.clear()
    active.mesh = None


os.register_at_fork(after_in_child=_forget_in_child)
