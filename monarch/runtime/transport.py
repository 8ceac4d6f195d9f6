"""ZeroMQ sockets: one inbox for a process, and one route to each process that it sends to.

A message is one frame on one route. So messages from one sender stay in order, and a KeyboardInterrupt
cannot leave half of one behind. Sending never blocks, even before the receiver exists. The route to any
process of another host is the one to the gateway.
"""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

import zmq

from monarch.runtime import addresses
from monarch.runtime.messages import Message, Several, decode, encode, relayed
from monarch.runtime.room import allow_many_descriptors

# zmq.Socket wraps these in Python for options that we do not use, at a microsecond a message.
_send = zmq.backend.Socket.send
_NO_WAIT = int(zmq.DONTWAIT)


class Transport:
    def __init__(self, address: str) -> None:
        allow_many_descriptors()
        self.address = address
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT) // 4)
        self._routes: dict[str, zmq.Socket[bytes]] = {}
        self._gateways: dict[str, str] = {}
        self._unread: collections.deque[bytes] = collections.deque()
        self._site, self._path = addresses.site_of(address), addresses.path_of(address)
        self.lock = threading.RLock()
        self._closed = False
        with _starting_patient_threads():
            self.inbox = self._context.socket(zmq.PULL)  # The first socket starts libzmq's threads.
        self.inbox.rcvhwm = 0
        self.inbox.backlog = 1024
        self.inbox.bind(f"ipc://{self._path}")

    def has_route(self, address: str) -> bool:
        return address in self._routes

    def gateway_for(self, address: str) -> str | None:
        """None for a process that is reached directly."""
        if address not in self._gateways:
            if addresses.site_of(address) == self._site:
                return None
            self._gateways[address] = addresses.gateway_for(address, self.address)
        return self._gateways[address]

    def send(self, address: str, message: Message) -> None:
        if address not in self._routes and (gateway := self.gateway_for(address)):
            address, message = gateway, relayed(address, message)
        self.send_frame(address, encode(message))

    def send_frame(self, address: str, frame: bytes) -> None:
        with self.lock:
            if not self._closed:
                _send(self._routes[address] if address in self._routes else self._connect(address), frame)

    def send_if_routed(self, address: str, frame: bytes) -> bool:
        """The short way, for all but the first message to a process of this host."""
        with self.lock:
            if (route := self._routes.get(address)) is None:
                return False
            _send(route, frame)
            return True

    def receive(self, wait: bool = True) -> Message | None:
        """The next message. None if there is none yet, or after the inbox's `rcvtimeo`."""
        try:
            message = decode(self._unread.popleft() if self._unread else self.inbox.recv(0 if wait else _NO_WAIT))
        except zmq.Again:
            return None
        if type(message) is Several:
            self._unread.extend(message.frames)
            return self.receive()
        return message

    def disconnect(self, address: str) -> None:
        """Close a route, and drop whatever it has not delivered."""
        with self.lock:
            self._gateways.pop(address, None)
            if route := self._routes.pop(address, None):
                route.close(linger=0)

    def close(self, linger: float) -> None:
        """Close everything, giving messages `linger` seconds to leave. Nobody may be in `receive`."""
        with self.lock:
            self._closed = True
            for route in self._routes.values():
                route.close(linger=int(linger * 1000))
            self._routes.clear()
        self.inbox.close(linger=0)
        self._context.term()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)

    def _connect(self, address: str) -> zmq.Socket[bytes]:
        is_client = addresses.client_pid(address) is not None
        if is_client:
            self._forget_dead_clients()
        route = self._context.socket(zmq.PUSH)
        route.sndhwm = 0
        # A proc or agent may still be starting. A client was listening before anyone knew its address.
        route.reconnect_ivl = 2
        route.reconnect_ivl_max = 2000 if is_client else 16
        route.connect(f"ipc://{addresses.path_of(address)}")
        self._routes[address] = route
        return route

    def _forget_dead_clients(self) -> None:
        for address in list(self._routes):
            if not addresses.may_be_alive(address, self.address):
                self.disconnect(address)


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """They wait for a core instead of taking the sender's, and so move a whole cast at once.

    They inherit the policy, since libzmq's own option for it aborts the process where it is refused.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(OSError):  # As in some sandboxes.
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
