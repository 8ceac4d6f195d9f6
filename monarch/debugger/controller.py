"""The actor that knows every stopped rank of a script or mesh.

It holds no state of any console's, so ranks simply stay paused when one quits or dies. What it does in the
user's own process is in `program`, which needs this class, and so is imported late.
"""

import asyncio
import linecache
from collections.abc import Sequence

from monarch.debugger.protocol import DebugSessionInfo, Key, Order, Reply, Session
from monarch.runtime import addresses
from monarch.runtime.actor import Actor, concurrent_endpoint, endpoint
from monarch.runtime.future import call_in_loop
from monarch.runtime.node import Sink, local_node
from monarch.runtime.port import Port


class DebugController(Actor, Sink):
    def __init__(self) -> None:
        self._sessions: dict[Key, Session] = {}
        self._awaited: dict[Key, asyncio.Future[Reply]] = {}
        self._listeners: set[Port[Reply]] = set()
        self._any_stopped = asyncio.Event()
        self._is_aborting = False
        self._loop = asyncio.get_running_loop()
        local_node().add_sink(self)
        if addresses.client_pid(local_node().address):
            from monarch.debugger.program import attend

            self._listeners.add(attend())

    @endpoint
    async def list(self) -> Sequence[DebugSessionInfo]:
        """The ranks that have stopped, or that are in the middle of a step."""
        return [session.info() for session in self._ordered()]

    @concurrent_endpoint
    async def wait_pending_session(self) -> None:
        await self._any_stopped.wait()

    @concurrent_endpoint
    async def enter(self) -> None:
        """Run the prompt in the program that owns the ranks, until `continue` or `quit`."""
        from monarch.debugger.program import enter

        await enter()

    # For consoles.

    @endpoint
    async def sessions(self) -> Sequence[Session]:
        return self._ordered()

    @endpoint
    async def listen(self, port: Port[Reply], is_listening: bool = True) -> None:
        (self._listeners.add if is_listening else self._listeners.discard)(port)

    @concurrent_endpoint
    async def tell(self, keys: Sequence[Key], line: str, patience: float) -> Sequence[Reply]:
        """Send a line to stopped sessions. Those that have not answered in time are given as running."""
        waits = {}
        for key in keys:
            if (session := self._sessions.get(key)) and session.is_stopped:
                self._send(session, line)
                waits[key] = self._awaited[key] = self._loop.create_future()
        if waits:
            await asyncio.wait(waits.values(), timeout=patience)
        replies = []
        for key in keys:
            if key in waits and waits[key].done():
                replies.append(waits[key].result())
            elif key in self._sessions:
                self._awaited.pop(key, None)
                replies.append(Reply(self._sessions[key]))
        return replies

    @endpoint
    async def order(self, order: Order, keys: Sequence[Key] | None = None) -> None:
        """Let these sessions go, or all of them."""
        self._let_go(order, keys)

    @endpoint
    async def set_aborting(self, is_aborting: bool) -> None:
        """While a cell is being stopped, no rank may wait at a prompt."""
        self._is_aborting = is_aborting
        if is_aborting:
            self._let_go(Order.ABORT, None)

    # For ranks.

    @endpoint
    async def stopped(self, session: Session) -> None:
        if self._is_aborting:
            session.inbox.send(Order.ABORT)
            return
        if session.key not in self._sessions:
            local_node().watch(session.key.proc)
        self._sessions[session.key] = session
        self._report(Reply(session))

    @endpoint
    async def ended(self, session: Session, ending: str) -> None:
        if self._sessions.pop(session.key, None):
            self._report(Reply(session._replace(prompt=None), ending))

    @endpoint
    async def source(self, filename: str) -> Sequence[str]:
        return linecache.getlines(filename)

    def proc_ended(self, address: str, reason: str) -> None:
        def bury() -> None:
            for session in self._ordered():
                if session.key.proc == address:
                    del self._sessions[session.key]
                    self._report(Reply(session._replace(prompt=None, output=""), reason))

        call_in_loop(self._loop, bury)

    def _ordered(self) -> Sequence[Session]:
        return sorted(self._sessions.values(), key=lambda session: (session.actor_name, session.rank))

    def _let_go(self, order: Order, keys: Sequence[Key] | None) -> None:
        for session in self._ordered():
            if keys is None or session.key in keys:
                self._send(session, order)
                del self._sessions[session.key]
                self._awaited.pop(session.key, None)  # Or its next stop would pass for a reply, and be news to nobody.

    def _send(self, session: Session, what: str | Order) -> None:
        session.inbox.send(what)
        self._sessions[session.key] = session._replace(prompt=None, output="")
        self._note_stops()

    def _report(self, reply: Reply) -> None:
        self._note_stops()
        if waiter := self._awaited.pop(reply.session.key, None):
            waiter.set_result(reply)
        else:
            for listener in self._listeners:
                listener.send(reply)

    def _note_stops(self) -> None:
        is_any = any(session.is_stopped for session in self._sessions.values())
        (self._any_stopped.set if is_any else self._any_stopped.clear)()
