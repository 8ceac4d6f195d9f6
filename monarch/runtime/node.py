"""This process's place in the runtime: its address, and the one thread that receives its messages.

That thread never runs user code. It hands calls to actors' threads and replies to futures, so a busy actor
delays neither another actor nor a control message.
"""

import atexit
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from monarch.runtime import addresses, bulk
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import (
    TAGS,
    Call,
    Ended,
    Gone,
    Message,
    Noticed,
    Relay,
    Release,
    Reply,
    Spawn,
    Watch,
    Wire,
    frame_of,
)
from monarch.runtime.serialize import Payload
from monarch.runtime.transport import Transport

logger = logging.getLogger("monarch")

_TICK_SECONDS = 0.25
# With nothing to look after. The ticks of 256 idle procs would otherwise add up to 1% of a core.
_RESTING_SECONDS = 60
_CLOSING_SECONDS = 1.0
_REPLY = TAGS[Reply]


class Sink:
    """Takes the replies to one id, on the receiving thread. No method may block."""

    def deliver(self, position: int, status: int, payload: Payload) -> None:
        raise NotImplementedError

    def proc_ended(self, address: str, reason: str) -> None:
        """A process has ended, and will send nothing more."""

    def actor_ended(self, actor_id: str, report: str) -> None:
        """An actor that this process has called will reply no more."""

    def tick(self) -> None:
        """Called a few times a second, from `Node.keep_ticking` until the sink leaves `Node.ticking`."""


class Node:
    def __init__(self, address: str, tick_seconds: float = _TICK_SECONDS) -> None:
        self.address = address
        self.ended: dict[str, str] = {}
        self.last_stacks: dict[str, str] = {}
        """What procs had dumped when they died, for whoever wants it to take."""
        self.noticed: set[str] = set()
        """The actors and procs whose failure some caller has received."""
        self.sinks: dict[int, Sink] = {}
        self.ticking: set[Sink] = set()
        self.segments = bulk.SegmentPool(address)
        self.on_close: list[Callable[[], object]] = []
        self.handlers: dict[type, Callable[[Any], object]] = {
            Reply: self._take_reply,
            Gone: self._actor_ended,
            Noticed: lambda noticed: self.noticed.add(noticed.cause),
            Release: lambda release: self.segments.release(release.receiver, release.segment),
            Ended: lambda ended: self._proc_ended(*ended),
        }
        self._ids = itertools.count(1)
        self._polled: dict[str, ProcessId] = {}
        self._watched: dict[str, str] = {}
        """The agent that reports on each proc or attached host."""
        self._tick_seconds = tick_seconds
        self._open = True
        self._is_resting = False
        self._transport = Transport(address)
        self._routing = self._transport.lock  # With two, a finaliser that sends could take them in the wrong order.
        self._transport.inbox.rcvtimeo = int(tick_seconds * 1000)
        self._thread = threading.Thread(target=self._serve, name="monarch-receiver", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def new_id(self) -> int:
        return next(self._ids)

    def add_sink(self, sink: Sink) -> int:
        reply_id = next(self._ids)
        self.sinks[reply_id] = sink
        return reply_id

    def send(self, address: str, message: Message) -> None:
        """Send without waiting. A message to a process that has ended is dropped."""
        with self._routing:
            if address in self._watched or self._transport.has_route(address) or self._may_connect(address):
                self._transport.send(address, message)

    def cast(
        self,
        kind: type[Call | Spawn],
        mesh_id: str,
        receivers: Iterable[tuple[str, int, int]],
        shared: tuple[Any, ...],
    ) -> None:
        """Send to each (address, rank, position). Another host is sent one copy, however many of them it has."""
        transport, tag, by_host = self._transport, TAGS[kind], dict[str, tuple[list[str], list[tuple[int, int]]]]()
        with self._routing:
            for address, rank, position in receivers:
                is_routed = transport.has_route(address)
                if not (is_routed or address in self._watched or self._may_connect(address)):
                    continue
                if is_routed or not transport.gateway_for(address):
                    transport.send_frame(address, frame_of(tag, (mesh_id, rank, position, *shared)))
                else:
                    there, places = by_host.setdefault(address.rpartition("/")[0], ([], []))
                    there.append(address)
                    places.append((rank, position))
            for there, places in by_host.values():
                gateway = transport.gateway_for(there[0])
                assert gateway
                transport.send(gateway, Relay(there, places, tag, (mesh_id, 0, 0, *shared)))

    def pack(self, payload: Payload, receivers: Sequence[str]) -> Wire:
        if not payload.buffers and len(payload.stream) < bulk.SHARED_FROM:
            return bytes(payload.stream)
        wire = self.segments.pack(payload, receivers)
        if type(wire) is not bytes:
            for address in receivers:
                if address in self.ended:
                    self.segments.release(address)
        return wire

    def unpack(self, wire: Wire) -> Payload:
        """Copy a payload out of a message. If that fails, loading the payload raises the error."""
        if type(wire) is bytes:
            return Payload(wire)
        try:
            return bulk.unpack(wire)
        except (OSError, EOFError, ImportError, MemoryError, RuntimeError) as error:
            return bulk.unreadable(error)
        finally:
            if segment := bulk.segment_of(wire):
                self.send(segment[0], Release(segment[1], self.address))

    def reply(self, address: str, reply_id: int, position: int, status: int, payload: Payload) -> None:
        fields = (reply_id, position, status, self.pack(payload, (address,)))
        if not self._transport.send_if_routed(address, frame_of(_REPLY, fields)):
            self.send(address, Reply(*fields))

    def watch(self, proc: str) -> None:
        """Have sinks told when a proc ends. Sending to it does that too."""
        with self._routing:
            if proc not in self._watched:
                self._may_connect(proc)

    def watch_process(self, address: str, process: ProcessId) -> None:
        """Notice the end of a process that no agent reports on. If it is an agent, its procs end with it."""
        self._polled[address] = process
        self._end_rest()

    def keep_ticking(self, sink: Sink) -> None:
        self.ticking.add(sink)
        self._end_rest()

    def close(self) -> None:
        for finish in reversed(self.on_close):
            finish()
        self.segments.wait_until_read(_CLOSING_SECONDS)
        self._open = False
        self._wake()
        self._thread.join()
        self._transport.close(_CLOSING_SECONDS)
        self.segments.trim(idle_seconds=0)

    def _wake(self) -> None:
        self._transport.send(self.address, Release(0, ""))  # Any message wakes the thread.

    def _end_rest(self) -> None:
        if self._is_resting:
            self._wake()

    def _may_connect(self, address: str) -> bool:
        if address in self.ended:
            return False
        if agent := addresses.reporter_of(address, self.address):
            self._watched[address] = agent
            if agent not in self._watched and not self._may_connect(agent):
                self._transport.send(self.address, Ended(address, self.ended.get(agent) or "ended with its host agent"))
                return False
            self._transport.send(agent, Watch(address, self.address))
        return True

    def _serve(self) -> None:
        receive, handlers, clock = self._transport.receive, self.handlers, time.monotonic
        next_tick = 0.0
        while self._open:
            try:
                message = receive()
                if not (is_quiet := message is None):
                    handlers[type(message)](message)
                    del message  # It may be large, and the next one far off.
                if clock() >= next_tick:
                    next_tick = clock() + self._tick_seconds / 2
                    self._tick()
                    if self._choose_pace(is_quiet):
                        next_tick = 0.0
            except Exception:  # Callbacks run here. If the thread ended, every caller would wait for ever.
                logger.exception("A message to %s could not be handled", self.address)

    def _choose_pace(self, is_quiet: bool) -> bool:
        """Rest if a whole tick has brought no message, and there is nothing to look after. Returns whether it does."""
        self._is_resting = is_quiet  # Ahead of the look, so that whoever adds something after it wakes this thread.
        if self.ticking or self._polled or not self.segments.is_empty:
            self._is_resting = False
        self._transport.inbox.rcvtimeo = int(1000 * (_RESTING_SECONDS if self._is_resting else self._tick_seconds))
        return self._is_resting

    def _tick(self) -> None:
        self.segments.trim()
        for sink in list(self.ticking):
            sink.tick()
        for agent, process in list(self._polled.items()):
            if not process.is_alive():
                del self._polled[agent]
                self._proc_ended(agent, f"ended with its host agent (pid {process.pid})")

    def _take_reply(self, reply: Reply) -> None:
        reply_id, position, status, body = reply
        payload = self.unpack(body)
        if sink := self.sinks.get(reply_id):
            sink.deliver(position, status, payload)

    def _actor_ended(self, gone: Gone) -> None:
        for sink in list(self.sinks.values()):
            sink.actor_ended(*gone)

    def _proc_ended(self, address: str, reason: str, stacks: str = "") -> None:
        if stacks:
            self.last_stacks[address] = stacks
        with self._routing:
            reason = self.ended.setdefault(address, reason)
            self._watched.pop(address, None)
            self._transport.disconnect(address)
            is_agent = addresses.agent_of(address) is None
            dependants = [each for each, agent in self._watched.items() if agent == address] if is_agent else []
        self.segments.release(address)
        for sink in list(self.sinks.values()):
            sink.proc_ended(address, reason)
        for dependant in dependants:
            self._proc_ended(dependant, reason)


_node: Node | None = None
_starting = threading.Lock()


def local_node() -> Node:
    """This process's node. A script or kernel gets one on first use, and closes it at exit."""
    if _node is None:
        with _starting:
            if _node is None:
                install(Node(addresses.new_client()))
                atexit.register(close_local_node)
    assert _node is not None
    return _node


def is_started() -> bool:
    return _node is not None


def install(node: Node) -> None:
    global _node
    _node = node
    node.start()


def close_local_node() -> None:
    global _node
    if _node is not None:
        _node.close()
        _node = None


def _forget_in_child() -> None:
    # The parent's sockets and thread are of no use in a forked child, such as a DataLoader's worker.
    global _node, _starting
    _node, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
