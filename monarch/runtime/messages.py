"""Everything that travels between processes.

An address names a process's socket (see `addresses`). A `Wire` is a user's value, serialised (see `bulk.pack`).
"""

import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from monarch.runtime import __version__
from monarch.runtime.shape import Dims

VERSION = f"{__version__} on Python {sys.version_info.major}.{sys.version_info.minor}"
"""Processes understand each other only if this is the same."""

Wire = bytes | tuple[Any, ...]

# The status of a reply, and what its body then is.
RETURNED = 0  # the value
RAISED = 1  # an `errors.Raised`: the endpoint raised, and the actor lives
FAILED = 2  # a sentence on why the actor cannot answer
THROWN = 3  # an `errors.Raised` from `Port.exception`, which the reader raises as it is
PASSED_ON = 4  # no answer yet: the address and id of another actor, which now has the response port


class Spawn(NamedTuple):
    """`position` is in the view that the actor is spawned on, and `rank` in the whole mesh.

    When the actor has ended, a `Reply` goes to `owner`, an address with a reply id. Without an owner it is a service
    of the runtime's, such as a notebook's rank, whose users watch over it themselves.
    """

    mesh_id: str
    rank: int
    position: int
    dims: Dims
    whole_dims: Dims
    root: str
    owner: tuple[str, int] | None
    group: str
    origin: bytes
    on_main_thread: bool
    is_async: bool
    body: Wire


class Call(NamedTuple):
    mesh_id: str
    rank: int
    position: int
    dims: Dims
    method: str
    is_control: bool
    has_port: bool
    reply_to: str | None
    reply_id: int
    body: Wire


class Stop(NamedTuple):
    mesh_id: str
    rank: int
    reason: str


class Gone(NamedTuple):
    """Tells a process that has called an actor that no more replies will come from it."""

    actor_id: str
    report: str


class Noticed(NamedTuple):
    """Tells the root that a caller has received the failure of this actor or proc."""

    cause: str


class SetUp(NamedTuple):
    """From a process to itself: a `setup` callback has ended. `error` is an `errors.Raised`, if it raised."""

    group: str
    error: Wire | None


class Reply(NamedTuple):
    reply_id: int
    position: int
    status: int
    body: Wire


class Ping(NamedTuple):
    """Is answered once the proc has run its `setup` callback."""

    group: str
    reply_to: str
    reply_id: int
    position: int


class Release(NamedTuple):
    """A receiver has copied a message out of the sender's shared memory."""

    segment: int
    receiver: str


class Shutdown(NamedTuple):
    """Asks a proc to end. It will be killed after `grace` seconds."""

    grace: float
    reason: str = "its owner has ended"


class Claim(NamedTuple):
    """Tells an agent the address of its client, which had none when it launched the agent."""

    client: str


class Leave(NamedTuple):
    """Tells an agent that its client is done with it."""

    ends_worker: bool = False


class Watch(NamedTuple):
    """Asks an agent to send `Ended` when one of its procs, clients or hosts has ended, or at once if it has."""

    proc: str
    watcher: str


class Ended(NamedTuple):
    proc: str
    reason: str
    stacks: str = ""
    """What it had written to its file for stack dumps, if it died."""


def stopped(reason: str) -> str:
    """The reason in `Ended` for a proc that was asked to end."""
    return f"was stopped ({reason})"


def was_stopped(ended_reason: str) -> bool:
    return ended_reason.startswith("was stopped (")


class Environment(NamedTuple):
    """All that a proc inherits. Procs share a fork server only if theirs are equal."""

    variables: tuple[tuple[str, str], ...]
    directory: str
    path: tuple[str, ...]
    preload: tuple[str, ...]
    package_times: tuple[int, ...]
    command: tuple[str, ...] = ()
    """What starts Python, if not the agent's own interpreter."""


class Additions(NamedTuple):
    """For procs on another host, which inherit the rest from its agent. `defaults` yield to that host's variables."""

    variables: tuple[tuple[str, str], ...]
    defaults: tuple[tuple[str, str], ...]
    directory: str
    path: tuple[str, ...]
    preload: tuple[str, ...]


class NewLog(NamedTuple):
    """A log for an agent to create, unless it is writing it already."""

    folder: str
    description: str


class StartProcs(NamedTuple):
    """Asks an agent for procs that live as long as `owner`, which also gets their output."""

    procs: tuple[str, ...]
    owner: str
    listener_id: int
    environment: Environment | Additions
    log: NewLog
    is_service: bool
    """They are not ranks of the mesh that the log is about."""


class StopProcs(NamedTuple):
    """Follows `Shutdown`: asks the agent to enforce it, and to reply once the procs have gone."""

    procs: tuple[str, ...]
    reason: str
    grace: float
    reply_to: str
    reply_id: int


class Keep(NamedTuple):
    """Asks an agent to let a proc outlive its owner."""

    proc: str
    reply_to: str
    reply_id: int


class Listen(NamedTuple):
    """Asks an agent to send procs' output to `listener`, under these ranks, for as long as that lives."""

    procs: tuple[str, ...]
    ranks: tuple[int, ...]
    listener: str
    listener_id: int
    log: NewLog


class SetLogLevel(NamedTuple):
    level: int


Unfinished = list[tuple[int, str]]
"""A proc's lines that have no end yet, such as progress bars, each after the number of its cell."""


class Output(NamedTuple):
    """What procs wrote."""

    agent: str
    listener_id: int
    chunks: list[tuple[Any, ...]]
    """The fields of each `logs.format.Chunk`."""
    unfinished: dict[int, Unfinished]
    """Of the ranks for which that has changed."""
    size: int
    log_problem: str


class OutputTaken(NamedTuple):
    """Lets an agent send more: it stops reading when a listener falls behind."""

    listener: str
    size: int


class Drain(NamedTuple):
    """Asks an agent to send all that procs have written so far, and then to reply."""

    procs: tuple[str, ...]
    ends_cell: bool
    reply_to: str
    reply_id: int


class Measure(NamedTuple):
    """Asks an agent for the CPU percentage and the memory of some procs."""

    procs: tuple[str, ...]
    reply_to: str
    reply_id: int


class DumpStacks(NamedTuple):
    """Asks an agent to signal procs that have a file for stack dumps, and to reply with what they write there."""

    procs: tuple[str, ...]
    reply_to: str
    reply_id: int


class Stored(NamedTuple):
    """Output on an attached host, for the log on the user's machine. None for `chunks` ends that host's part."""

    agent: str
    log: NewLog
    chunks: list[tuple[Any, ...]] | None


class Relay(NamedTuple):
    """A message for processes of one other host, on its way through the gateways.

    In a cast, each receiver has its own rank and position, which take the place of the message's second and third
    fields.
    """

    receivers: Sequence[str]
    places: Sequence[tuple[int, int]]
    tag: int
    fields: tuple[Any, ...]


class Several(NamedTuple):
    """Encoded messages that a gateway passes on together."""

    frames: list[bytes]


class Hold(NamedTuple):
    """Opens a lease on hosts and on the commands that start them, or passes it on. It ends when its owner does."""

    lease: str
    owner: str
    hosts: tuple[str, ...]


class RunCommand(NamedTuple):
    """Asks an agent to run a launcher's command. Each line of its output is a reply, and last its exit code."""

    lease: str
    command: list[str]
    variables: dict[str, str]
    directory: str
    stdin: bytes
    reply_to: str
    reply_id: int


class Attach(NamedTuple):
    """Tells an agent where to find the worker for a host, and where other hosts can."""

    agent: str
    name: str
    endpoint: str
    public_endpoint: str
    key: bytes


class Peer(NamedTuple):
    """Tells a gateway where it may be able to reach another host directly."""

    host: str
    endpoint: str


class LetGo(NamedTuple):
    """Ends a lease. It is answered when the procs and the commands have ended."""

    lease: str
    reason: str
    ends_workers: bool
    reply_to: str
    reply_id: int


Message = (
    Spawn
    | Call
    | Stop
    | Gone
    | Noticed
    | SetUp
    | Reply
    | Ping
    | Release
    | Shutdown
    | Leave
    | Watch
    | Ended
    | StartProcs
    | StopProcs
    | Keep
    | Listen
    | Output
    | OutputTaken
    | Drain
    | SetLogLevel
    | Measure
    | DumpStacks
    | Stored
    | Relay
    | Several
    | Hold
    | RunCommand
    | Attach
    | Peer
    | LetGo
    | Claim
)

KINDS = Message.__args__
TAGS = {kind: tag for tag, kind in enumerate(KINDS)}


def frame_of(tag: int, fields: tuple[Any, ...]) -> bytes:
    """Plain tuples pickle several times faster than named ones, and the busiest senders make no named one."""
    return pickle.dumps((tag, fields), 5)


def encode(message: Message) -> bytes:
    return frame_of(TAGS[type(message)], tuple(message))


def decode(frame: bytes) -> Message:
    tag, fields = pickle.loads(frame)
    message: Message = tuple.__new__(KINDS[tag], fields)
    return message


def relayed(address: str, message: Message) -> Relay:
    return Relay((address,), (), TAGS[type(message)], tuple(message))


def plain_reply(reply_id: int, value: object) -> Reply:
    """From an agent, whose values are small and of built-in types."""
    return Reply(reply_id, 0, RETURNED, pickle.dumps(value))
