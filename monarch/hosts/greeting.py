"""First contact with a worker, which finds out what is wrong if anything is."""

import json
import socket
import time
from typing import NamedTuple

import zmq

from monarch.links import curve, key, packet
from monarch.links.endpoint import DEFAULT_PORT, Endpoint
from monarch.runtime.messages import VERSION

PATIENCE_SECONDS = 8.0
"""For a worker that is still starting."""

_ANSWER_SECONDS = 8.0
_RETRY_SECONDS = 0.05
_ZEROMQ_SIGNATURE = b"\xff"


class HostError(RuntimeError):
    """A host could not be attached. The message names it."""


class Contact(NamedTuple):
    name: str
    """As the user knows the host."""
    endpoint: Endpoint
    public_endpoint: Endpoint | None = None
    """Where other hosts can reach it, if `endpoint` is a tunnel."""

    @classmethod
    def at(cls, endpoint: Endpoint) -> Contact:
        return cls(
            endpoint.host if endpoint.port in (None, DEFAULT_PORT) else f"{endpoint.host}:{endpoint.port}", endpoint
        )


class HostInfo(NamedTuple):
    name: str
    cpus: int
    gpus: int
    most_procs: int
    why: str
    """What limits the number of procs."""


def wait_until_open(name: str, endpoint: Endpoint, seconds: float) -> Endpoint:
    """Returns the endpoint with a number for its host."""
    deadline = time.monotonic() + seconds
    try:
        resolved = endpoint.resolved()
    except (socket.gaierror, UnicodeError) as error:
        raise HostError(f"The host {name} is unknown: {error}. Check its name.") from None
    while True:
        try:
            first = _first_byte(resolved, max(1.0, deadline - time.monotonic()))
            break
        except OSError as error:
            if time.monotonic() < deadline:
                time.sleep(_RETRY_SECONDS)
            elif isinstance(error, ConnectionRefusedError | FileNotFoundError):
                advice = f"Start one there: monarch worker --addr {endpoint}"
                raise HostError(f"No worker is listening on {name} ({endpoint}). {advice}") from None
            else:
                advice = "Check that it is up and that no firewall blocks the port, or go through ssh://."
                raise HostError(f"{name} ({endpoint}) is unreachable: {error.strerror or error}. {advice}") from None
    if first != _ZEROMQ_SIGNATURE:
        raise HostError(f"What answers for {name} at {endpoint} is not a Monarch worker. Check the address.")
    return resolved


def greet(name: str, endpoint: Endpoint, secret: bytes) -> HostInfo:
    with zmq.Context() as context, curve.dial(context, secret) as dial:
        dial.ipv6 = ":" in endpoint.host
        with dial.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
            dial.connect(str(endpoint))
            dial.send(packet.HELLO)
            poller = zmq.Poller()
            poller.register(dial, zmq.POLLIN)
            poller.register(hang_ups, zmq.POLLIN)
            ready = dict(poller.poll(int(_ANSWER_SECONDS * 1000)))
            dial.disable_monitor()
        if dial not in ready and ready:
            raise HostError(
                f"The worker on {name} has another key than the one in {key.path()}. Copy that file to the same "
                "place there, or to where MONARCH_KEY_FILE points, and start the worker again."
            )
        if dial not in ready:
            raise HostError(f"The worker on {name} does not answer. Check that its process is not suspended.")
        said = json.loads(dial.recv())
    if said["version"] != VERSION:
        raise HostError(
            f"{name} has monarch-notebook {said['version']}, but this is {VERSION}. "
            "Install the same version for the same Python on both."
        )
    return HostInfo(name, *(said[field] for field in HostInfo._fields[1:]))


def _first_byte(endpoint: Endpoint, seconds: float) -> bytes:
    family = socket.AF_UNIX if endpoint.port is None else socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    path = "\0" + endpoint.host[1:] if endpoint.host.startswith("@") else endpoint.host
    with socket.socket(family) as probe:
        probe.settimeout(seconds)
        probe.connect(path if endpoint.port is None else (endpoint.host, endpoint.port))
        try:
            return probe.recv(1)
        except TimeoutError, ConnectionError:
            return b""
