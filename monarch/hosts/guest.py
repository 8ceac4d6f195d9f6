"""One attachment of a worker's host: an agent for its procs, and a gateway to the hosts of the same home."""

import functools
import os
import selectors
import shutil
import subprocess
from collections.abc import Callable

from monarch.hosts import family, interpreter
from monarch.links import packet
from monarch.links.gateway import Gateway
from monarch.links.packet import Packet
from monarch.links.wires import TICK_SECONDS, Dial, Wires
from monarch.runtime import addresses
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import Ended, Leave, Message, Peer, Relay, Release, Watch
from monarch.runtime.transport import Transport

ABANDONED_AFTER_SECONDS = 40


class Guest:
    def __init__(
        self,
        opening: Packet,
        interface: str,
        key: bytes,
        wires: Wires,
        selector: selectors.BaseSelector,
        answer: Callable[[bytes, bytes], None],
    ) -> None:
        """`interface` is for gloo. `answer` sends a packet on one of the connections that the worker has accepted."""
        self.home, self.host = opening.source, opening.target
        self.connection = b""
        """The one on which the home was last heard."""
        self.silence = 0
        self.ending: str | None = None
        """Why the agent was told to end."""
        self.ends_worker = self.has_ended = False
        self._key, self._wires, self._selector, self._answer = key, wires, selector, answer
        self._dials: dict[str, Dial | None] = {}
        self._agent, address = (addresses.on_host(self.home, self.host, name) for name in ("agent", "gateway"))
        self._folder = os.path.dirname(addresses.path_of(address))
        os.mkdir(self._folder, 0o700)
        self._transport = Transport(address)
        self.gateway = Gateway(self.host, self.home, self._transport, self._transmit, self._handle)
        arguments = (self._agent, address, ProcessId.of(os.getpid()))
        self._process = subprocess.Popen(
            interpreter.command_from_anywhere("monarch.hosts.agent", *arguments),
            env={"GLOO_SOCKET_IFNAME": interface, **os.environ},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the worker, which then ends the procs properly.
        )
        assert self._process.stdout
        self._lifeline = self._process.stdout
        selector.register(self._lifeline, selectors.EVENT_READ, self._hear_agent)
        wires.add(self._transport.inbox, self._read_one)

    def end(self, how: str) -> None:
        """`how` goes on from the host's name, as in "whose worker was stopped"."""
        if self.ending is None:
            self.ending = how
            # Its procs are not being stopped at their owners' wish, so the home must hear of the host first.
            self._answer(self.connection, self.farewell())
            self._transport.send(self._agent, Leave())

    def farewell(self) -> bytes:
        return packet.pack(packet.GONE, self.host, self.home, data=(self.ending or "").encode())

    def tick(self) -> None:
        self.silence += 1
        if self.silence * TICK_SECONDS > ABANDONED_AFTER_SECONDS:
            self.end(f"whose worker had heard nothing from here for {ABANDONED_AFTER_SECONDS} s")
        self.gateway.tick()
        for host, dial in self._dials.items():
            if dial:
                dial.tick()
                dial.send(packet.pack(packet.PING, self.host, host))

    def _read_one(self) -> bool:
        if (message := self._transport.receive(wait=False)) is not None:
            self._handle(message)
        return message is not None

    def _handle(self, message: Message) -> None:
        if type(message) is Relay:
            self.gateway.relay(message)
        elif type(message) is Release:
            self.gateway.release(message)
        elif type(message) is Ended:
            self.gateway.forget(message.proc)
            if not addresses.agent_of(message.proc) and (
                dial := self._dials.pop(addresses.host_of(message.proc), None)
            ):
                dial.close()
        elif type(message) is Peer and message.host in self._dials:
            dial = self._dials[message.host] = Dial(self._wires, message.endpoint, self._key, lambda _: None)
            dial.send(packet.pack(packet.PING, self.host, message.host))
        elif type(message) is Leave:
            self.ends_worker = message.ends_worker
            self._transport.send(self._agent, message)

    def _transmit(self, host: str, frame: bytes) -> None:
        """Straight to another host while that answers, and else through the home."""
        if self.ending:
            return
        if host != self.home and host not in self._dials:
            self._dials[host] = None
            watch = Watch(addresses.on_host(self.home, host, "agent"), self._transport.address)
            self._transport.send(addresses.home_of(self._agent, self._agent), watch)
        dial = self._dials.get(host)
        (dial.send if dial and dial.is_up else functools.partial(self._answer, self.connection))(frame)

    def _hear_agent(self) -> None:
        if os.read(self._lifeline.fileno(), 4096):
            return
        while self._read_one():
            pass
        self.gateway.flush()
        self.ending = self.ending or f"whose agent {family.describe_exit(self._process.wait())}"
        self._process.wait()
        self.has_ended = True
        self._selector.unregister(self._lifeline)
        self._wires.remove(self._transport.inbox)
        self._lifeline.close()
        for dial in filter(None, self._dials.values()):
            dial.close()
        self.gateway.close()
        self._transport.close(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)
