"""The life of one actor: its construction, its messages, its supervision of others, and its end.

However it ends, the order is the same: its callers are told, what it owns is stopped, `__cleanup__` runs, and
its owner is told.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from monarch.runtime import addresses, context, faults
from monarch.runtime.actor import EndpointMethod, endpoints_of
from monarch.runtime.context import Context, Instance
from monarch.runtime.definitions import Arrival
from monarch.runtime.errors import (
    MeshFailure,
    Raised,
    SupervisionError,
    failure_report,
    format_exception,
    stop_report,
)
from monarch.runtime.future import Future
from monarch.runtime.messages import FAILED, RAISED, RETURNED, Call, Gone, Spawn
from monarch.runtime.node import Node
from monarch.runtime.ownership import Owner
from monarch.runtime.port import NoPort, ResponsePort
from monarch.runtime.screening import require_well_formed
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import Extent, Point

CLEANUP_SECONDS = 3.0
OWNED_SECONDS = 12.0
"""How long an actor that is ending waits for what it owns. Procs are killed a little sooner."""

Letter = tuple[Call, Payload]


class Ending(NamedTuple):
    report: str
    error: Exception | None
    """None for a stop."""


class Remains(NamedTuple):
    """All that is kept of an actor that has ended, for calls that come later."""

    report: str
    last_words: str | None

    def refuse(self, node: Node, call: Call) -> None:
        if call.reply_to is not None and self.last_words:
            node.reply(call.reply_to, call.reply_id, call.position, FAILED, dump(self.last_words))


class Runner:
    """`run` is for the actor's own thread. Any thread may call the other public methods."""

    def __init__(self, node: Node, spawn: Spawn) -> None:
        self.finished = threading.Event()
        self.spawn = spawn._replace(body=b"")
        self.owner = Owner()
        self.callers: set[str] = set()
        self.ending: Ending | None = None
        self.was_refused = False
        """Its proc takes no more actors, so it is never constructed."""
        self._node = node
        self._arguments: Payload | None = node.unpack(spawn.body)
        rank = Point(spawn.position, Extent.of(spawn.dims))
        place = Point(spawn.rank, Extent.of(spawn.whole_dims))
        self._identity = Instance(spawn.mesh_id, rank, place, spawn.root, spawn.origin, self)
        self._actor: Any = None
        self._endpoints: dict[str, EndpointMethod[..., Any]] = {}
        self._constructed = threading.Event()
        self._drain_reason: str | None = None
        self._lock = threading.Lock()

    def run(self) -> None:
        raise NotImplementedError

    def would_wait_for_itself(self, is_blocking: bool) -> bool:
        """Whether the actor's queue would stand still while the caller of this waits."""
        raise NotImplementedError

    def _enqueue(self, letter: Letter | None) -> None:
        """None ends the actor when it is reached."""
        raise NotImplementedError

    def _enqueue_failure(self, failure: MeshFailure) -> None:
        raise NotImplementedError

    def interrupt(self) -> None:
        """Cut the running message short, where that is possible."""

    @property
    def has_cleanup(self) -> bool:
        return hasattr(self._actor, "__cleanup__")

    def remains(self) -> Remains:
        assert self.ending
        # A service stops only with its proc, of which the agent tells its callers.
        return Remains(self.ending.report, self.ending.report if self.spawn.owner or self.ending.error else None)

    def post(self, call: Call, payload: Payload) -> None:
        if call.reply_to not in self.callers and call.reply_to is not None:
            require_well_formed(call)  # An address that cannot be answered would end the actor's thread.
            self.callers.add(call.reply_to)  # First, so that an ending on another thread cannot miss it.
        if self.ending:
            self._refuse(call)
        elif call.is_control:
            threading.Thread(target=self._control, args=(call, payload), name="monarch-control", daemon=True).start()
        else:
            self._enqueue((call, payload))

    def drain(self, reason: str) -> None:
        """Finish the messages that are already queued, then end."""
        self._drain_reason = reason
        self._enqueue(None)

    def stop(self, reason: str) -> None:
        """Finish the running message, but fail its caller and all others at once."""
        self.stop_after_message(reason)
        self._tell_callers()

    def stop_after_message(self, reason: str) -> None:
        self._end(Ending(stop_report(repr(self._identity), reason), None))

    def fail(self, error: BaseException | None, report: str) -> None:
        report = failure_report(repr(self._identity), report)
        if self._end(Ending(report, error if isinstance(error, Exception) else SupervisionError(report))):
            self._tell_callers()
            self.interrupt()

    def supervise(self, failure: MeshFailure) -> None:
        """Take the failure of an actor that this one has spawned."""
        if self.spawn.owner is None and not hasattr(self._actor, "__supervise__"):
            faults.report(failure)  # A service, such as the shell of a rank, outlives its user's mistakes.
        elif self.ending is None:
            self._enqueue_failure(failure)
        else:
            self._note_late_failure(failure.report())

    def _end(self, ending: Ending) -> bool:
        with self._lock:
            if self.ending:
                return False
            self.ending = ending
        self._enqueue(None)
        return True

    def _enter(self) -> None:
        context.current.set(Context(self._identity, self.spawn.position, self.spawn.dims))

    def _construct(self) -> None:
        assert self._arguments is not None
        self._enter()
        try:
            # Whoever spawns a class means it as it is now, with the present values of its globals.
            (actor_class, *args), kwargs = self._arguments.load(Arrival(refresh_copies=True))
            self._endpoints = endpoints_of(actor_class)
            self._actor = actor_class(*args, **kwargs)
        except BaseException as error:  # User code: the callers and the owner are told.
            self._crash(error)
        context.current.get().exit(None)
        self._arguments = None
        self._constructed.set()

    def _control(self, call: Call, payload: Payload) -> None:
        self._constructed.wait()
        if not self.ending:
            self._handle(call, payload)

    def _handle(self, call: Call, payload: Payload) -> None:
        try:
            self._answer(call, self._invoke(call, payload))
        except BaseException as error:  # User code: reported to the caller.
            self._report(call, error)

    def _invoke(self, call: Call, payload: Payload) -> Any:
        context.current.set(Context(self._identity, call.position, call.dims))
        args, kwargs = payload.load()
        if call.has_port:
            port: Any = NoPort() if call.reply_to is None else ResponsePort(call.reply_to, call.reply_id, call.position)
            args = (port, *args)
        if endpoint := self._endpoints.get(call.method):
            return endpoint.method(self._actor, *args, **kwargs)
        return self._adapt(getattr(self._actor, call.method)(*args, **kwargs))

    def _adapt(self, result: Any) -> Any:
        """Make what a plain method returned, which may be of the other kind, like an endpoint's result."""
        raise NotImplementedError

    def _answer(self, call: Call, result: Any) -> None:
        context.current.get().exit(None)
        if call.reply_to is not None and not call.has_port:
            self._node.reply(call.reply_to, call.reply_id, call.position, RETURNED, dump(result))

    def _report(self, call: Call, error: BaseException) -> None:
        if isinstance(error, Exception) and call.reply_to is not None and not call.has_port:
            context.current.get().exit(error)
            self._node.reply(call.reply_to, call.reply_id, call.position, RAISED, dump(Raised.of(error)))
        else:
            self._crash(error)
            self._refuse(call)

    def _crash(self, error: BaseException) -> None:
        context.current.get().exit(error)
        self.fail(error, format_exception(error))
        self._note_late_failure(format_exception(error))

    def _note_late_failure(self, report: str) -> None:
        """If something fails while the actor is being stopped, its owner still has to learn of it."""
        if self.ending and self.ending.error is None:
            report = failure_report(repr(self._identity), report)
            self.ending = Ending(report, SupervisionError(report))

    def _refuse(self, call: Call) -> None:
        if call.reply_to is not None:
            self.remains().refuse(self._node, call)

    def _tell_callers(self) -> None:
        if report := self.remains().last_words:
            for caller in self.callers.copy():
                if addresses.may_be_alive(caller, self._node.address):
                    self._node.send(caller, Gone(self._identity.actor_id, report))

    def _ask_supervisor(self, failure: MeshFailure) -> Any:
        self._enter()
        supervise = getattr(self._actor, "__supervise__", None)
        return supervise and supervise(failure)

    def _judge(self, failure: MeshFailure, is_handled: object, error: BaseException | None = None) -> None:
        context.current.get().exit(error)
        if is_handled:
            return
        if error is None:
            self.fail(None, f"It did not handle a failure of {failure.mesh_name}:\n{failure.report()}")
        else:
            self.fail(error, f"{format_exception(error)}\nIts __supervise__ was handling this:\n{failure.report()}")

    def _stop_owned(self) -> Future[None]:
        self.stop(self._drain_reason or "")
        return self.owner.stop_all("its owner has ended")

    @contextlib.contextmanager
    def _cleaning_up(self) -> Iterator[Exception | None]:
        """Gives the argument for `__cleanup__`, and reports if that raises or overruns."""
        assert self.ending
        self._enter()
        overrun = f"Its __cleanup__ did not finish within {CLEANUP_SECONDS:g} s."
        watchdog = threading.Timer(CLEANUP_SECONDS, self._finish, [overrun])
        watchdog.daemon = True
        watchdog.start()
        try:
            yield self.ending.error
            context.current.get().exit(None)
        except BaseException as error:  # User code: reported to the owner.
            context.current.get().exit(error)
            self._finish(f"Its __cleanup__ raised:\n{format_exception(error)}")
        finally:
            watchdog.cancel()

    def _release(self) -> None:
        """Let go of the actor, so that what it holds is finalised."""
        assert self.ending
        self.owner.stop_all("its owner has ended")  # Whatever it has made while it was ending.
        if self.ending.error:  # The traceback's frames hold the actor.
            self.ending = Ending(self.ending.report, SupervisionError())
        self._actor = None
        self._finish()

    def _finish(self, problem: str | None = None) -> None:
        assert self.ending
        report = self.ending.report if self.ending.error else None
        if problem:
            report = f"{report}\n{problem}" if report else failure_report(repr(self._identity), problem)
        with self._lock:
            if self.finished.is_set():
                return
            owner = self.spawn.owner
            if owner and owner[0] not in self._node.ended and addresses.may_be_alive(owner[0], self._node.address):
                self._node.reply(*owner, self.spawn.position, FAILED if report else RETURNED, dump(report))
            elif report:
                print(report, file=sys.stderr, flush=True)
            self.finished.set()
