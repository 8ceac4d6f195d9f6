"""The host agent: it starts, stops and buries the procs of one host, and logs and forwards their output.

It runs no user code and never imports torch, so it answers whatever its procs are doing. It holds the lease:
a proc lives as long as its owner, which is another proc or the client that launched the agent. The agent
ends once its client and all procs have gone.

On the user's machine it is also the home of any hosts that are attached. On such a host, its client is the worker.
"""

import contextlib
import functools
import logging
import os
import selectors
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from monarch.hosts import environment, family, observe, protocol
from monarch.hosts.servers import ForkServer
from monarch.logs.capture import Capture, Listener
from monarch.logs.format import NO_RANK
from monarch.runtime import addresses, messages
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import (
    Drain,
    Ended,
    Environment,
    Keep,
    Shutdown,
    StartProcs,
    StopProcs,
    Watch,
)
from monarch.runtime.screening import require_well_formed
from monarch.runtime.transport import Transport
lazy from monarch.hosts.home import Home

logger = logging.getLogger("monarch")

_CHECK_SECONDS = 0.25
# With the check above, this keeps the promise that procs end within 5 s of their client.
_ORPHAN_GRACE = 3.5
# Waking for every line would cost a chatty proc more than printing it does.
_READING_PAUSE = 0.005
_MOST_AT_ONCE = 256


@dataclass
class _Proc:
    owner: str | None
    server: ForkServer | None = None
    pid: int | None = None
    stop_reason: str | None = None
    grace: float | None = None
    kill_at: float | None = None


def main(
    address: str, client: str, client_process: tuple[int, float], expected: list[Any] | None = None, seconds: float = 0
) -> None:
    """The arguments have been through JSON."""
    agent = Agent(address, client, ProcessId(*client_process))
    if expected:
        agent.warm_up(Environment(*_as_tuples(expected)), seconds)
    agent.serve()


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


class Agent:
    def __init__(self, address: str, client: str, client_process: ProcessId) -> None:
        family.adopt_orphans()
        self._folder = os.path.dirname(addresses.path_of(address))
        self._address, self._client = address, client
        self._client_process: ProcessId | None = client_process
        self._transport = Transport(address)
        self._capture = Capture(address, self._send)
        self._procs: dict[str, _Proc] = {}
        self._ended: dict[str, str] = {}
        self._watchers: dict[str, set[str]] = {}
        self._stop_requests: list[StopProcs] = []
        self._servers: dict[Environment, ForkServer] = {}
        self._resume_reading_at: float | None = None
        self._ending_reason: str | None = None
        self._home: Home | None = None
        self._has_mail = True
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._transport.inbox.fileno(), selectors.EVENT_READ, self._note_mail)
        self._selector.register(self._capture, selectors.EVENT_READ, self._read_output)
        self._handlers: dict[type, Callable[[Any], None]] = {
            StartProcs: self._start,
            StopProcs: self._stop_requested,
            Watch: self._watch,
            Drain: self._drain,
            Keep: self._keep,
            messages.Listen: self._listen,
            messages.OutputTaken: lambda taken: self._capture.taken(*taken),
            messages.Claim: self._claim,
            messages.Leave: lambda _: self._client_gone(),
            messages.Measure: functools.partial(self._observe, observe.measure),
            messages.DumpStacks: functools.partial(self._observe, observe.dump_stacks),
            messages.Stored: self._capture.writers.take,
            Ended: lambda ended: self._forget(ended.proc, ended.reason),
        }

    def warm_up(self, expected: Environment, seconds: float) -> None:
        """Its variables are those that the procs have beyond this agent's."""
        variables = tuple(sorted({**os.environ, **dict(expected.variables)}.items()))
        self._server_for(expected._replace(variables=variables), unwanted_at=time.monotonic() + seconds)

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_ending_reason", "its host agent got SIGTERM"))
        try:
            next_check = wake_at = 0.0
            while self._is_needed():
                for key, _ in self._selector.select(0 if self._has_mail else wake_at - time.monotonic()):
                    key.data()
                if self._has_mail:
                    self._read_inbox()
                now = time.monotonic()
                if self._resume_reading_at and now >= self._resume_reading_at:
                    self._resume_reading_at = None
                    self._selector.register(self._capture, selectors.EVENT_READ, self._read_output)
                if now >= next_check:
                    next_check = now + _CHECK_SECONDS
                    self._check(now)
                wake_at = min(next_check, self._resume_reading_at or next_check)
                if self._home:
                    wake_at = min(wake_at, self._home.work())
        finally:
            family.kill_children()
            self._transport.close(linger=0.2)
        # After a crash the folder stays, for the traceback in its log.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_needed(self) -> bool:
        has_client = self._client_process and not self._ending_reason
        return bool(self._procs or has_client or (self._home and self._home.has_leases))

    def _send(self, address: str, message: messages.Message) -> None:
        if address not in self._ended:
            self._transport.send(address, message)

    def _reply(self, request: StopProcs | Drain | Keep) -> None:
        self._send(request.reply_to, messages.plain_reply(request.reply_id, None))

    def _note_mail(self) -> None:
        self._has_mail = True

    def _read_inbox(self) -> None:
        """Its descriptor signals only the first of several messages. A flood must not hold up the hosts' pings."""
        for _ in range(_MOST_AT_ONCE):
            try:
                if (message := self._transport.receive(wait=False)) is None:
                    self._has_mail = False
                    return
                self._handle(message)
            except Exception:  # If the agent ended, so would every mesh.
                logger.exception("A message to %s could not be handled", self._address)

    def _handle(self, message: messages.Message) -> None:
        if type(message) is not messages.Relay:  # Each call to another host is one, and it is only passed on.
            require_well_formed(message)
        if not self._home and type(message) not in self._handlers:  # Most agents never need it, and start sooner.
            self._home = Home(self._transport, self._selector, self._handle, self._watch_elsewhere)
            self._handlers |= self._home.handlers
        self._handlers[type(message)](message)

    def _observe(
        self, look: Callable[[dict[str, int]], object], request: messages.Measure | messages.DumpStacks
    ) -> None:
        pids = {each: pid for each in request.procs if (proc := self._procs.get(each)) and (pid := proc.pid)}

        def answer() -> None:
            self._send(request.reply_to, messages.plain_reply(request.reply_id, look(pids)))

        threading.Thread(target=answer, daemon=True).start()

    def _read_output(self) -> None:
        if not self._capture.read_ready():
            self._selector.unregister(self._capture)
            self._resume_reading_at = time.monotonic() + _READING_PAUSE

    def _drain(self, request: Drain) -> None:
        self._capture.drain(request.procs, request.ends_cell)
        self._reply(request)

    def _claim(self, claim: messages.Claim) -> None:
        self._client = self._client or claim.client

    def _keep(self, request: Keep) -> None:
        if proc := self._procs.get(request.proc):
            proc.owner = None
        self._reply(request)

    def _listen(self, request: messages.Listen) -> None:
        for address, rank in zip(request.procs, request.ranks, strict=True):
            self._capture.listen(address, Listener(request.listener, request.listener_id, rank, request.log))
        self._watch_elsewhere(request.listener)

    def _watch_elsewhere(self, address: str) -> None:
        """Hear of the end of an owner or listener that is neither this agent's proc nor its client."""
        if address in self._ended:
            self._forget(address, self._ended[address])
        elif address not in self._procs and address not in self._watchers and address != self._client:
            self._watchers[address] = set()
            if (agent := addresses.reporter_of(address, self._address)) and agent != self._address:
                self._send(agent, Watch(address, self._address))
                if addresses.is_remote(agent):
                    self._watch_elsewhere(agent)

    def _watch(self, request: Watch) -> None:
        if request.proc in self._ended:
            self._send(request.watcher, Ended(request.proc, self._ended[request.proc]))
        else:
            self._watchers.setdefault(request.proc, set()).add(request.watcher)

    def _start(self, request: StartProcs) -> None:
        self._procs.update({address: _Proc(request.owner) for address in request.procs})
        try:
            server = self._server_for(environment.complete(request.environment, self._folder))
            for address in request.procs:
                self._procs[address].server = server
                rank = NO_RANK if request.is_service else addresses.rank_of(address)
                pipes = {each: protocol.pipe_path(address, each) for each in (1, 2)}
                self._capture.open(address, pipes, Listener(request.owner, request.listener_id, rank, request.log))
        except (OSError, ValueError, TypeError) as error:  # Such as a variable that is not a string.
            self._bury(request.procs, f"could not be started ({error})")
            return
        server.start(request.procs)
        owner = self._procs.get(request.owner)
        self._watch_elsewhere(request.owner)
        if owner and owner.stop_reason:
            self._stop_owned_by(request.owner, _ORPHAN_GRACE)

    def _server_for(self, wanted: Environment, unwanted_at: float | None = None) -> ForkServer:
        if wanted not in self._servers:
            # The latest server of each kind stays warm for the next mesh. Older idle ones are not worth their memory.
            for idle in set(self._servers.values()) - {proc.server for proc in self._procs.values()}:
                if idle.environment.preload == wanted.preload:
                    self._end_server(idle)
            server = self._servers[wanted] = ForkServer(wanted, self._folder, unwanted_at)
            self._selector.register(server.connection, selectors.EVENT_READ, functools.partial(self._hear, server))
            self._selector.register(server.output, selectors.EVENT_READ, server.read_output)
        return self._servers[wanted]

    def _hear(self, server: ForkServer) -> None:
        if server.connection.closed:
            return
        try:
            kind, address, detail = server.connection.recv()
        except EOFError, ConnectionError:
            self._end_server(server)
            return
        proc = self._procs.get(address)
        if kind == protocol.EXITED:
            self._bury([address], detail)
        elif proc is None:
            family.kill(detail)
        else:
            proc.pid = detail
            self._start_clock(proc)

    def _end_server(self, server: ForkServer) -> None:
        self._selector.unregister(server.connection)
        self._selector.unregister(server.output)
        del self._servers[server.environment]
        how = server.end()
        commands = self._home.command_pids() if self._home else []
        family.kill_children(spare=[*commands, *(each.pid for each in self._servers.values())])
        lost = [address for address, proc in self._procs.items() if proc.server is server]
        self._bury(lost, f"ended with its fork server, which {how}")

    def _stop_requested(self, request: StopProcs) -> None:
        for address in request.procs:
            self._stop(address, request.reason, request.grace)
        self._stop_requests.append(request)
        self._answer_stop_requests()

    def _stop(self, address: str, reason: str, grace: float) -> None:
        proc = self._procs.get(address)
        if proc and (proc.grace is None or grace < proc.grace):
            proc.stop_reason, proc.grace = proc.stop_reason or reason, grace
            self._start_clock(proc)
            self._stop_owned_by(address, grace)

    def _start_clock(self, proc: _Proc) -> None:
        if proc.pid and proc.grace is not None:
            proc.kill_at = time.monotonic() + proc.grace

    def _stop_owned_by(self, owner: str, grace: float) -> None:
        for address in [address for address, proc in self._procs.items() if proc.owner == owner]:
            if proc := self._procs.get(address):
                self._stop(address, "its owner has ended", grace)
                if proc.pid:
                    self._send(address, Shutdown(grace))
                else:
                    self._bury([address], "was never started")

    def _client_gone(self) -> None:
        self._client_process = None
        if addresses.is_remote(self._address):
            self._ending_reason = "its host was let go"
            self._check(time.monotonic())
        elif self._client:
            self._forget(self._client, "has gone")
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._client)

    def _check(self, now: float) -> None:
        self._capture.tick()
        if self._client_process and not self._client_process.is_alive():
            self._client_gone()
        for address in list(self._watchers) if self._home else ():
            if not addresses.may_be_alive(address, self._address):
                self._forget(address, "has gone")
        for server in [each for each in self._servers.values() if each.unwanted_at and now >= each.unwanted_at]:
            self._end_server(server)
        if self._ending_reason and self._home:
            self._home.let_all_go(self._ending_reason)
        for address, proc in list(self._procs.items()):
            if self._ending_reason and proc.stop_reason is None:
                self._send(address, Shutdown(_ORPHAN_GRACE))
                self._stop(address, self._ending_reason, _ORPHAN_GRACE)
            if proc.pid and proc.kill_at and now >= proc.kill_at:
                family.kill(proc.pid)

    def _bury(self, procs: Iterable[str], how: str) -> None:
        for address in procs:
            if proc := self._procs.pop(address, None):
                said = self._capture.close(address, None if proc.stop_reason else f"The process {how}.")
                death = f"{how}: {said}" if said and protocol.is_starting(address) else how
                stacks = "" if proc.stop_reason else observe.take_dump(address)
                pipes = (protocol.pipe_path(address, descriptor) for descriptor in (1, 2))
                for path in (addresses.path_of(address), protocol.dump_path(address), *pipes):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(path)
                self._forget(address, messages.stopped(proc.stop_reason) if proc.stop_reason else death, stacks)
        self._answer_stop_requests()

    def _forget(self, address: str, reason: str, stacks: str = "") -> None:
        self._ended[address] = reason
        self._transport.disconnect(address)
        self._capture.forget(address)
        self._capture.writers.release(address)
        for watcher in self._watchers.pop(address, ()):
            if watcher != self._address:
                self._send(watcher, Ended(address, reason, stacks))
        self._stop_owned_by(address, _ORPHAN_GRACE)
        if self._home:
            self._home.forget(address)
        if addresses.is_attached_host(address):
            for proc in [each for each in self._watchers if addresses.agent_of(each) == address]:
                self._forget(proc, reason)

    def _answer_stop_requests(self) -> None:
        for request in list(self._stop_requests):
            if self._procs.keys().isdisjoint(request.procs):
                self._stop_requests.remove(request)
                self._reply(request)
