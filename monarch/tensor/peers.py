"""How the ranks of a collective agree to run it.

A rank whose input has failed cannot take part, and the others would wait for ever. So the members first meet,
by message, at the first of them: either all go on, or all get the failure. The meeting also decides whether the
group must be connected afresh, which is all that recovery takes.
"""

import collections
import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from monarch.collectives import ledger
from monarch.runtime.node import Sink, local_node
from monarch.runtime.port import Port
from monarch.runtime.serialize import Payload
from monarch.tensor.failure import Failure, Poisoned, RankLost, first_failure
lazy from monarch.tensor.connection import Connection, choose_place, serve_store  # It imports dynamo, which is slow.

Members = tuple[int, ...]
Meeting = tuple[Members, int]

_ARRIVED, _VERDICT, _WAITING, _LEFT, _FAILED = range(5)
_EVER: Meeting = ((), 0)
_OBITUARY_SECONDS = 2.0


class Peers(Sink):
    def __init__(self, rank: int, failure_of: Callable[[BaseException], Failure], gpu: Callable[[], int]) -> None:
        self._rank, self._failure_of, self._gpu = rank, failure_of, gpu
        self._node = local_node()
        self.port_id = self._node.add_sink(self)
        self._ports: list[Port[Any]] = []
        self._changed = threading.Condition()
        self._notes: dict[tuple[Meeting, int], dict[int, Any]] = collections.defaultdict(dict)
        self._meetings: collections.Counter[Members] = collections.Counter()
        self._connections: dict[tuple[Members, bool], Connection] = {}
        self._running: dict[Meeting, Connection] = {}
        self._store: dist.TCPStore | None = None
        self._is_closed = False

    def introduce(self, ports: Sequence[tuple[str, int]]) -> None:
        self._ports = [Port(*each) for each in ports]

    @contextlib.contextmanager
    def together(
        self,
        groups: Iterable[Members],
        values: Sequence[object],
        on_gpu: bool,
        runs_users_code: bool = False,
        spoiled: dict[int, Failure] | None = None,
    ) -> Iterator[list[Connection]]:
        """Connections for collectives on these values. If one member raises within this, the others do.

        Users' code may leave out a collective, so after that, every member tells the others what it has issued.
        `spoiled` is for failures that do not stop the rest. Those of the other members are added to it.
        """
        failure, gpu = first_failure(values), None
        try:
            gpu = (socket.gethostname(), self._gpu()) if on_gpu else None
        except RuntimeError as error:
            failure = failure or self._failure_of(error)
        joined: dict[Meeting, Connection] = {}
        for members in groups:  # All of them, even after a failure, so that every member counts the same meetings.
            self._meetings[members] += 1
            meeting = (members, self._meetings[members])
            try:
                joined[meeting] = self._meet(meeting, failure, on_gpu, gpu, {} if spoiled is None else spoiled)
            except (Poisoned, RankLost) as error:
                failure = failure or self._failure_of(error)
        try:
            if failure:
                raise Poisoned(failure)
            self._start(joined, runs_users_code)
            yield list(joined.values())
            if runs_users_code:
                self._finish(joined)
            for connection in joined.values():
                connection.synchronize()
        except BaseException as error:  # User code, or a lost connection. It is raised again.
            failure = self._cause(error, joined)
            for meeting, connection in joined.items():
                self._tell(meeting[0], meeting, _LEFT, (failure, None))
                connection.release("it has failed")
            raise Poisoned(failure) from None
        finally:
            with self._changed:
                self._running.clear()
                self._node.ticking.discard(self)
                for meeting in joined:
                    self._notes.pop((meeting, _WAITING), None)
                    self._notes.pop((meeting, _LEFT), None)

    def close(self) -> None:
        """From any thread: end every wait, now and later."""
        self._is_closed = True
        self._review()

    def disconnect(self, has_failed: bool) -> None:
        if has_failed:  # The process lives on, so nobody else would tell them.
            self._tell(range(len(self._ports)), _EVER, _FAILED, None)
        self._node.sinks.pop(self.port_id, None)
        for connection in self._connections.values():
            connection.close()
        self._connections.clear()
        self._store = None

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        meeting, kind, sender, note = payload.load()
        with self._changed:
            self._notes[meeting, kind][sender] = note
            self._review()

    def proc_ended(self, address: str, reason: str) -> None:
        self._review()

    def tick(self) -> None:
        """While users' code runs: tell the other members what it waits for."""
        for meeting, connection in list(self._running.items()):
            if (own := connection.ledger()).awaited:
                self._tell(meeting[0], meeting, _WAITING, own)
        self._review()

    def _meet(
        self, meeting: Meeting, failure: Failure | None, on_gpu: bool, gpu: object, spoiled: dict[int, Failure]
    ) -> Connection:
        members = leader, *others = meeting[0]
        known = self._connections.get((members, on_gpu))
        if known is None:
            for member in members:
                self._node.watch(self._ports[member].address)
        own = (failure, known is not None and not known.is_broken, gpu, spoiled)
        if leader == self._rank:
            arrivals = [own, *self._collect(meeting, _ARRIVED, others).values()]
            failures, are_connected, gpus, each_spoiled = zip(*arrivals, strict=True)
            all_spoiled = dict(collections.ChainMap(*each_spoiled))
            failure, place = first_failure(failures), None
            if not (failure or all(are_connected)):
                try:
                    self._store = self._store or serve_store()
                    place = choose_place(self._store, meeting, gpus)
                except (OSError, RuntimeError) as error:
                    failure = self._failure_of(error)
            self._tell(others, meeting, _VERDICT, (failure, place, all_spoiled))
        else:
            self._tell([leader], meeting, _ARRIVED, own)
            failure, place, all_spoiled = self._collect(meeting, _VERDICT, [leader])[leader]
        if failure:
            raise Poisoned(failure)
        spoiled.update(all_spoiled)
        if place:
            if known:
                known.close()
            known = self._connections[members, on_gpu] = Connection(members, self._rank, place)
        assert known is not None
        return known

    def _start(self, joined: dict[Meeting, Connection], runs_users_code: bool) -> None:
        with self._changed:
            self._running.update(joined)
            self._review()
        if runs_users_code:
            self._node.keep_ticking(self)
        for connection in joined.values():
            connection.connect()

    def _finish(self, joined: dict[Meeting, Connection]) -> None:
        for meeting, connection in joined.items():
            self._tell(meeting[0], meeting, _LEFT, (None, connection.ledger()))
        for meeting, connection in joined.items():
            notes = self._collect(meeting, _LEFT, [member for member in meeting[0] if member != self._rank])
            if failure := first_failure(failure for failure, _ in notes.values()):
                raise Poisoned(failure)
            if reason := self._find_doomed(meeting, connection, notes, [self._rank]):
                raise RuntimeError(f"The function left a collective that could not complete: {reason}.")

    def _cause(self, error: BaseException, joined: dict[Meeting, Connection]) -> Failure:
        """An operation that was abandoned is blamed on whatever made another rank leave."""

        def cause() -> Poisoned | RankLost | None:
            return next(filter(None, map(self._obstacle, joined)), None)

        if not isinstance(error, Poisoned) and any(each.was_let_down(error) for each in joined.values()):
            with self._changed:
                # A closed connection can be noticed before the agent reports the death that closed it.
                self._changed.wait_for(
                    lambda: cause() or any(each.is_released for each in joined.values()), _OBITUARY_SECONDS
                )
                error = cause() or error
        return self._failure_of(error)

    def _obstacle(self, meeting: Meeting) -> Poisoned | RankLost | None:
        if failure := first_failure(failure for failure, _ in self._notes.get((meeting, _LEFT), {}).values()):
            return Poisoned(failure)
        return self._loss(meeting[0])

    def _loss(self, members: Members) -> RankLost | None:
        if self._is_closed:
            return RankLost("The tensor engine has exited.")
        for member in self._notes.get((_EVER, _FAILED), {}).keys() & members:
            return RankLost(f"An operation between ranks could not complete: the engine of rank {member} has failed.")
        for member in members if self._node.ended else ():
            if reason := self._node.ended.get(proc := self._ports[member].address):
                return RankLost(f"An operation between ranks could not complete: rank {member} {reason}.", proc)
        return None

    def _review(self) -> None:
        """Wake whoever waits for a note, and free a rank that waits in a collective in vain."""
        with self._changed:
            for meeting, connection in self._running.items():
                if self._obstacle(meeting):
                    connection.release("another rank has failed")
                elif reason := self._find_doomed(meeting, connection, self._notes.get((meeting, _LEFT), {})):
                    connection.release(reason)
            self._changed.notify_all()

    def _find_doomed(
        self, meeting: Meeting, connection: Connection, notes: dict[int, Any], also_finished: Sequence[int] = ()
    ) -> str | None:
        """`notes` are from the members that have left. A ledger that is out of date proves no less than it did."""
        waiting = self._notes.get((meeting, _WAITING), {})
        if not (notes or waiting):
            return None
        ledgers = {member: waiting.get(member, ledger.Ledger()) for member in meeting[0]}
        ledgers |= {member: left for member, (_, left) in notes.items()} | {self._rank: connection.ledger()}
        finished = [*notes, *also_finished]
        if reason := ledger.find_doomed(ledgers, finished, after_failure=True):
            return reason
        is_cycle = ledger.is_cycle(ledgers, [member for member in meeting[0] if member not in finished])
        return "the ranks were waiting for each other" if is_cycle else None

    def _tell(self, members: Iterable[int], meeting: Meeting, kind: int, note: object) -> None:
        for member in members:
            if member != self._rank:
                self._ports[member].send((meeting, kind, self._rank, note))

    def _collect(self, meeting: Meeting, kind: int, senders: Sequence[int]) -> dict[int, Any]:
        with self._changed:
            notes = self._notes[meeting, kind]
            self._changed.wait_for(lambda: len(notes) == len(senders) or self._loss(meeting[0]))
            del self._notes[meeting, kind]
            if len(notes) < len(senders):
                raise self._loss(meeting[0]) or AssertionError()
            return dict(sorted(notes.items()))
