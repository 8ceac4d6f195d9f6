"""The part of an agent that attaches other hosts to the user's machine.

It dials each host's worker, so nothing has to reach this machine. It alone decides that a host is lost, and it passes
packets on between hosts that cannot reach each other. Hosts are held by leases, which end when their owners do.
"""

import json
import selectors
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from monarch.hosts.commands import Command
from monarch.links import packet
from monarch.links.gateway import BrokenLink, Gateway
from monarch.links.wires import TICK_SECONDS, Dial, Wires
from monarch.runtime import addresses, messages
from monarch.runtime.messages import Attach, Ended, Hold, Leave, LetGo, Message, Peer, Relay, Release, RunCommand
from monarch.runtime.transport import Transport

LOST_AFTER_SECONDS = 12
_CLOSING_CHECK_SECONDS = 0.01


@dataclass
class _Lease:
    owner: str
    commands: list[Command] = field(default_factory=list)
    ending_reason: str | None = None
    requests: list[LetGo] = field(default_factory=list)


@dataclass
class _Host:
    agent: str
    lease: _Lease
    attached: Attach | None = None
    dial: Dial | None = None
    introduced_to: set[str] = field(default_factory=set)


class Home:
    def __init__(
        self,
        transport: Transport,
        selector: selectors.BaseSelector,
        handle: Callable[[Message], None],
        watch: Callable[[str], None],
    ) -> None:
        """`handle` takes messages for the agent, and `watch` has it call `forget` when a process has ended."""
        self._transport, self._selector, self._handle, self._watch = transport, selector, handle, watch
        self._token = addresses.host_of(transport.address)
        self._wires = Wires(selector)
        self._gateway = Gateway(self._token, self._token, transport, self._transmit, handle)
        self._leases: dict[str, _Lease] = {}
        self._hosts: dict[str, _Host] = {}
        self._next_tick = 0.0
        self.handlers: dict[type, Callable[[Any], None]] = {
            Relay: self._gateway.relay,
            Release: self._gateway.release,
            Hold: self._hold,
            RunCommand: self._run,
            Attach: self._attach,
            LetGo: self._let_go,
        }

    @property
    def has_leases(self) -> bool:
        return bool(self._leases)

    def command_pids(self) -> list[int]:
        return [command.pid for lease in self._leases.values() for command in lease.commands]

    def work(self) -> float:
        """After each wait of the agent's. Returns the latest time for the next call."""
        self._wires.read()
        if is_tick := time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + TICK_SECONDS
            self._tick()
        is_closing = any(lease.ending_reason for lease in self._leases.values())
        if is_tick or is_closing:
            self._check_leases()
        send_at = self._gateway.flush()
        if self._wires.unread:
            return 0.0
        return send_at or (time.monotonic() + _CLOSING_CHECK_SECONDS if is_closing else self._next_tick)

    def forget(self, address: str) -> None:
        self._gateway.forget(address)
        if addresses.is_attached_host(address):
            host = self._hosts.pop(addresses.host_of(address), None)
            if host and host.dial:
                host.dial.close()
        for lease in list(self._leases.values()):
            if lease.owner == address:
                self._end(lease, "its owner has ended")

    def let_all_go(self, reason: str) -> None:
        for lease in list(self._leases.values()):
            self._end(lease, reason)

    def _hold(self, request: Hold) -> None:
        lease = self._leases.setdefault(request.lease, _Lease(request.owner))
        lease.owner = request.owner
        self._hosts.update({addresses.host_of(agent): _Host(agent, lease) for agent in request.hosts})
        self._watch(request.owner)

    def _run(self, request: RunCommand) -> None:
        def tell(said: str | int) -> None:
            self._gateway.send(request.reply_to, messages.plain_reply(request.reply_id, said))

        try:
            if (lease := self._leases.get(request.lease)) is None or lease.ending_reason:
                raise OSError("it is no longer wanted")
            lease.commands.append(Command(request, self._selector, tell))
        except OSError as error:
            tell(f"{request.command[0]} could not be run: {error.strerror or error}")
            tell(127)

    def _attach(self, request: Attach) -> None:
        if host := self._hosts.get(token := addresses.host_of(request.agent)):
            host.attached = request
            host.dial = Dial(self._wires, request.endpoint, request.key, self._take)
            self._ping(token, host)
            self._gateway.send_again(token)

    def _let_go(self, request: LetGo) -> None:
        lease = self._leases.setdefault(request.lease, _Lease(request.reply_to))
        lease.requests.append(request)
        self._end(lease, request.reason, request.ends_workers)

    def _end(self, lease: _Lease, reason: str, ends_workers: bool = False) -> None:
        if lease.ending_reason:
            return
        lease.ending_reason = reason
        for token, host in list(self._hosts.items()):
            if host.lease is lease and host.dial:
                self._gateway.send(addresses.on_host(self._token, token, "gateway"), Leave(ends_workers))
            elif host.lease is lease:
                self._lose(host, "")

    def _check_leases(self) -> None:
        for name, lease in list(self._leases.items()):
            is_over = lease.ending_reason and not any(host.lease is lease for host in self._hosts.values())
            for command in lease.commands:
                if is_over:
                    command.end()
                command.check()
            lease.commands = [command for command in lease.commands if not command.has_ended]
            if is_over and not lease.commands:
                del self._leases[name]
                for request in lease.requests:
                    self._gateway.send(request.reply_to, messages.plain_reply(request.reply_id, None))

    def _tick(self) -> None:
        self._gateway.tick()
        for token, host in list(self._hosts.items()):
            if host.dial and host.dial.silence * TICK_SECONDS >= LOST_AFTER_SECONDS:
                self._lose(host, f"which has not answered for {LOST_AFTER_SECONDS} s")
            elif host.dial:
                host.dial.tick()
                self._ping(token, host)

    def _ping(self, token: str, host: _Host) -> None:
        assert host.dial and host.attached
        if host.dial.has_answered:
            host.dial.send(packet.pack(packet.PING, self._token, token))
        else:
            known_as = json.dumps({"endpoint": host.attached.public_endpoint}).encode()
            host.dial.send(packet.pack(packet.OPEN, self._token, token, data=known_as))

    def _transmit(self, token: str, frame: bytes) -> None:
        if (host := self._hosts.get(token)) and host.dial:
            host.dial.send(frame)

    def _take(self, frame: bytes) -> None:
        arrived = packet.unpack(frame)
        if (host := self._hosts.get(arrived.source)) is None or arrived.kind == packet.PONG:
            return
        if arrived.kind == packet.GONE:
            self._lose(host, str(arrived.data, "utf-8", "replace"))
        elif arrived.target == self._token:
            try:
                self._gateway.receive(arrived)
            except BrokenLink as error:
                self._lose(host, str(error))
        elif (target := self._hosts.get(arrived.target)) and target.attached:
            self._transmit(arrived.target, frame)
            if arrived.target not in host.introduced_to:
                host.introduced_to.add(arrived.target)
                gateway = addresses.on_host(self._token, arrived.source, "gateway")
                self._gateway.send(gateway, Peer(arrived.target, target.attached.public_endpoint))

    def _lose(self, host: _Host, how: str) -> None:
        if host.lease.ending_reason:
            reason = messages.stopped(host.lease.ending_reason)
        else:
            reason = f"was lost with its host {host.attached and host.attached.name}, {how}"
        self._handle(Ended(host.agent, reason))
