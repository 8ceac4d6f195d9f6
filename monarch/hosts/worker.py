"""The process that offers its host to the user's clients. It is the only one with a port of ours."""

import contextlib
import json
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

import zmq

from monarch.hosts import interfaces, limits
from monarch.hosts.guest import Guest
from monarch.links import curve, key, packet
from monarch.links.endpoint import Endpoint
from monarch.links.gateway import BrokenLink
from monarch.links.wires import TICK_SECONDS, Wires
from monarch.runtime import future as futures
from monarch.runtime.addresses import runtime_root
from monarch.runtime.future import Future
from monarch.runtime.messages import VERSION
from monarch.runtime.room import allow_many_descriptors

_MORE = int(zmq.RCVMORE)
_UNKNOWN = b"whose worker was restarted"


class Worker:
    def __init__(self, secret: bytes, idle_seconds: float | None = None, serves_once: bool = False) -> None:
        """It ends after `idle_seconds` with no client, or if it `serves_once`, when its last client has left."""
        allow_many_descriptors()
        runtime_root()  # If that is unusable, now is the time to say so.
        self.selector = selectors.DefaultSelector()
        self._key, self._idle_seconds, self._serves_once = secret, idle_seconds, serves_once
        self._wires = Wires(self.selector)
        self._guests: dict[str, Guest] = {}
        self._farewells: dict[str, bytes] = {}
        self._paths: list[str] = []
        self._ending: str | None = None
        self._idle_since = time.monotonic()
        self._listener, questions = curve.listen(self._wires.context, secret)
        self._wires.add(questions, lambda: curve.authenticate(questions, questions.recv_multipart(), secret))
        self._wires.add(self._listener, self._read)

    def listen(self, endpoint: Endpoint) -> Endpoint:
        """Returns the address, with the port that was chosen if that was 0."""
        try:
            resolved = endpoint.resolved()
            self._listener.ipv6 = ":" in resolved.host
            if resolved.port is None and not resolved.host.startswith("@"):
                _require_unused(resolved.host)
                self._paths.append(resolved.host)
            self._listener.bind(str(resolved))
        except (zmq.ZMQError, OSError) as error:
            self._close()
            cause = os.strerror(error.errno) if isinstance(error, zmq.ZMQError) and error.errno else error.strerror
            raise OSError(f"The worker cannot listen at {endpoint}: {cause}. Give it another address.") from None
        return endpoint._replace(port=Endpoint.parse(self._listener.getsockopt_string(zmq.LAST_ENDPOINT)).port)

    def end(self, how: str) -> None:
        """`how` goes on from "whose worker". Safe in a signal handler."""
        self._ending = self._ending or f"whose worker {how}"

    def serve(self) -> None:
        next_tick = wake_at = 0.0
        try:
            with self._ending_on_signals():
                while self._guests or not self._ending:
                    for ready, _ in self.selector.select(0 if self._wires.unread else wake_at - time.monotonic()):
                        ready.data()
                    self._wires.read()
                    if is_tick := time.monotonic() >= next_tick:
                        next_tick = time.monotonic() + TICK_SECONDS
                    wake_at = min([next_tick, *filter(None, self._attend_guests(is_tick))])
        finally:
            self._close()

    def _attend_guests(self, is_tick: bool) -> Iterator[float | None]:
        for guest in list(self._guests.values()):
            if guest.has_ended:
                del self._guests[guest.host]
                self._farewells[guest.host] = guest.farewell()
                self._answer(guest.connection, guest.farewell())
                self._idle_since = time.monotonic()
                if guest.ends_worker or (self._serves_once and not self._guests):
                    self.end("was shut down")
                continue
            if self._ending:
                guest.end(self._ending)
            if is_tick:
                guest.tick()
            yield guest.gateway.flush()
        if self._idle_seconds and not self._guests and time.monotonic() > self._idle_since + self._idle_seconds:
            self.end("was idle")

    def _read(self) -> None:
        connection, frame = self._listener.recv(), self._listener.recv()
        while self._listener.get(_MORE):  # We send no more parts, and they would pass for the next packet.
            self._listener.recv()
        if frame == packet.HELLO:
            self._answer(connection, json.dumps(_describe_host()).encode())
            return
        arrived = packet.unpack(frame)
        if arrived.kind == packet.OPEN and arrived.target not in self._guests.keys() | self._farewells.keys():
            self._admit(arrived)
        if (guest := self._guests.get(arrived.target)) is None or guest.ending:
            if arrived.kind in (packet.OPEN, packet.PING):
                unknown = packet.pack(packet.GONE, arrived.target, arrived.source, data=_UNKNOWN)
                self._answer(connection, guest.farewell() if guest else self._farewells.get(arrived.target, unknown))
            return
        if arrived.source == guest.home:
            guest.connection, guest.silence = connection, 0
        if arrived.kind in (packet.OPEN, packet.PING):
            self._answer(connection, packet.pack(packet.PONG, guest.host, arrived.source))
        else:
            try:
                guest.gateway.receive(arrived)
            except BrokenLink as error:
                guest.end(str(error))

    def _admit(self, opening: packet.Packet) -> None:
        known_as = Endpoint.parse(json.loads(bytes(opening.data))["endpoint"])
        try:
            interface = interfaces.interface_of(interfaces.LOOPBACK if known_as.is_local_only else known_as.host)
            self._guests[opening.target] = Guest(
                opening, interface, self._key, self._wires, self.selector, self._answer
            )
        except OSError as error:
            how = f"whose worker could not start an agent ({error})".encode()
            self._farewells[opening.target] = packet.pack(packet.GONE, opening.target, opening.source, data=how)

    def _answer(self, connection: bytes, frame: bytes) -> None:
        self._wires.send(self._listener, frame, to=connection)

    @contextlib.contextmanager
    def _ending_on_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        heard = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main]
        before = {each: signal.getsignal(each) for each in heard if signal.getsignal(each) is not signal.SIG_IGN}
        for each in before:
            signal.signal(each, lambda number, _: self.end(f"got {signal.Signals(number).name}"))
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    def _close(self) -> None:
        self._wires.close(linger=1.0)
        self.selector.close()
        for path in self._paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _describe_host() -> dict[str, object]:
    gpus = limits.gpu_count(os.environ.get("CUDA_VISIBLE_DEVICES"))
    most_procs, why = limits.room()
    return {"version": VERSION, "cpus": limits.cpu_count(), "gpus": gpus, "most_procs": most_procs, "why": why}


def _require_unused(path: str) -> None:
    """libzmq would delete whatever is at the path, be it another worker's socket or a file."""
    with socket.socket(socket.AF_UNIX) as probe:
        if os.path.isfile(path) or probe.connect_ex(path) == 0:
            raise OSError(0, "that path is in use")


def _listening(private_key: object, ca: object, address: str) -> Worker:
    check_trust(private_key, ca)
    worker = Worker(key.load())
    worker.listen(Endpoint.parse(address))
    return worker


def check_trust(private_key: object, ca: object) -> None:
    if private_key is not None or ca not in (None, "trust_all_connections"):
        raise NotImplementedError(
            "Certificates are not supported: every connection is secured with your key. "
            'Pass ca="trust_all_connections", and name another key file with MONARCH_KEY_FILE.'
        )


def run_worker_loop_until_shutdown(*, private_key: None = None, ca: str | None = None, address: str) -> None:
    """Offer this host to holders of your key, until one of them shuts it down. `ca` turns nothing off."""
    _listening(private_key, ca, address).serve()


def run_worker_loop_forever(*, private_key: None = None, ca: str | None = None, address: str) -> None:
    """Like `run_worker_loop_until_shutdown`, but it then ends the process."""
    run_worker_loop_until_shutdown(private_key=private_key, ca=ca, address=address)
    sys.exit(0)


def start_worker_loop_forever(*, private_key: None = None, ca: str | None = None, address: str) -> Future[None]:
    """Like `run_worker_loop_until_shutdown`, on a thread. The Future is done when it has been shut down."""
    return futures.in_thread(_listening(private_key, ca, address).serve, "monarch-worker")
