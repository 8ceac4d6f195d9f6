"""One host's end of its links. It carries its processes' messages to other hosts, and delivers theirs."""

import functools
import time
from collections.abc import Callable, Generator

from monarch.links import courier, packet
from monarch.links.link import Link
from monarch.links.packet import Counts, Packet
from monarch.runtime import addresses, bulk, messages
from monarch.runtime.messages import KINDS, TAGS, Call, Message, Relay, Release, Reply, Several, Watch
from monarch.runtime.transport import Transport

_COMBINING_SECONDS = 0.002
_CALL, _REPLY, _REPLY_TO = TAGS[Call], TAGS[Reply], Call._fields.index("reply_to")


class BrokenLink(Exception):
    """Messages have been lost, and only the end of the host tells their senders. The text goes on from its name."""


class _Peer:
    def __init__(self, link: Link, receiver: Generator[None, memoryview]) -> None:
        self.link, self.receiver = link, receiver
        self.batch: list[Relay] = []
        self.replies_due = 0
        """To the latest cast from there. A batch waits a moment for them, so that they travel together."""
        self.send_at = 0.0


class Gateway:
    """`host` and `home` are tokens. `transmit` sends a packet towards a host, and may lose it.

    `handle` takes the messages for the transport's own address.
    """

    def __init__(
        self,
        host: str,
        home: str,
        transport: Transport,
        transmit: Callable[[str, bytes], None],
        handle: Callable[[Message], None],
    ) -> None:
        self._host, self._home, self._transport = host, home, transport
        self._transmit, self._handle = transmit, handle
        self._own_addresses = {transport.address, addresses.on_host(home, home, "agent")}
        self._segments = bulk.SegmentPool(transport.address)
        self._peers: dict[str, _Peer] = {}
        self._unsent: set[_Peer] = set()
        self._watched: set[str] = set()
        self._ended: set[str] = set()
        self._lost: set[str] = set()

    def send(self, address: str, message: Message) -> None:
        if self._transport.gateway_for(address):
            self.relay(messages.relayed(address, message))
        elif self._can_reach(address):
            self._transport.send(address, message)

    def relay(self, relay: Relay) -> None:
        """Whatever is not for a host of the same home goes to the home, whose machine has all the others."""
        address, is_bulk = relay.receivers[0], courier.is_bulk(relay)
        is_sibling = address.startswith(f"@{self._home}/")
        if peer := self._peer(addresses.host_of(address) if is_sibling else self._home):
            if not peer.batch:
                peer.send_at = time.monotonic() + _COMBINING_SECONDS
                self._unsent.add(peer)
            peer.batch.append(relay)
            peer.replies_due -= relay.tag == _REPLY
            if is_bulk:
                self._send_batch(peer)

    def flush(self) -> float | None:
        """Send what has been relayed. Returns when to call this again, if some of it is waiting."""
        now = time.monotonic()
        for peer in [peer for peer in self._unsent if peer.replies_due <= 0 or now >= peer.send_at]:
            self._send_batch(peer)
        return min((peer.send_at for peer in self._unsent), default=None)

    def receive(self, arrived: Packet) -> None:
        if peer := self._peer(arrived.source):
            try:
                peer.link.receive(arrived.kind, arrived.counts, arrived.data)
            except Exception as error:  # Unpickling can raise anything.
                raise BrokenLink(f"whose messages could not be read ({error!r:.200})") from error

    def send_again(self, host: str) -> None:
        if peer := self._peers.get(host):
            peer.link.send_again()

    def release(self, release: Release) -> None:
        self._segments.release(release.receiver, release.segment)

    def tick(self) -> None:
        self._segments.trim()
        for peer in self._peers.values():
            peer.link.tick()

    def forget(self, address: str) -> None:
        """A process of this host, or the agent of another, has ended."""
        if self._transport.gateway_for(address) and addresses.is_attached_host(address):
            self._lost.add(host := addresses.host_of(address))
            if peer := self._peers.pop(host, None):
                self._unsent.discard(peer)
                peer.receiver.close()
        self._ended.add(address)
        self._watched.discard(address)
        self._transport.disconnect(address)
        self._segments.release(address)

    def close(self) -> None:
        for peer in self._peers.values():
            peer.receiver.close()
        for address in self._watched:
            self._segments.release(address)
        self._segments.trim(idle_seconds=0)

    def _peer(self, host: str) -> _Peer | None:
        if host not in self._peers and host not in self._lost:
            receiver = courier.receiver(self._segments, functools.partial(self._deliver, host))
            next(receiver)
            self._peers[host] = _Peer(Link(functools.partial(self._put, host), receiver.send), receiver)
        return self._peers.get(host)

    def _put(self, host: str, kind: int, counts: Counts, data: bytes) -> None:
        self._transmit(host, packet.pack(kind, self._host, host, counts, data))

    def _send_batch(self, peer: _Peer) -> None:
        batch, peer.batch, peer.replies_due = peer.batch, [], 0
        self._unsent.discard(peer)
        peer.link.send(courier.as_chunks(batch, self.send))

    def _deliver(self, source: str, batch: list[Relay]) -> None:
        frames: dict[str, list[bytes]] = {}
        for relay in batch:
            receivers, places, tag, fields = relay
            if receivers[0] in self._own_addresses:
                self._handle(KINDS[tag]._make(fields))
                continue
            if gateway := self._transport.gateway_for(receivers[0]):  # It is on a host of another home.
                frames.setdefault(gateway, []).append(messages.encode(relay))
                continue
            if tag == _CALL and len(receivers) > 1 and fields[_REPLY_TO]:
                self._peers[source].replies_due = len(receivers)
            for at, address in enumerate(receivers):
                if self._can_reach(address):
                    own = (fields[0], *places[at], *fields[3:]) if places else fields
                    frames.setdefault(address, []).append(messages.frame_of(tag, own))
                else:
                    self._segments.release(address)
        for address, several in frames.items():
            self._transport.send_frame(address, messages.encode(Several(several)) if several[1:] else several[0])

    def _can_reach(self, address: str) -> bool:
        """The route to a process has to be closed when it ends, so its end is asked for."""
        if address not in self._watched and address not in self._ended:
            self._watched.add(address)
            own = self._transport.address  # At home, that is an agent, which watches any client for whoever asks.
            if agent := (own if addresses.client_pid(address) else addresses.reporter_of(address, own)):
                self._transport.send(agent, Watch(address, own))
        return address not in self._ended
