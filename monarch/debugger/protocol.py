"""What stopped ranks, the controller and consoles say to each other."""

import enum
from pathlib import PurePath
from typing import NamedTuple

from monarch.runtime.port import Port

CELL_ACTOR = "cell"
"""The name of the actor that runs a notebook's cells, which goes without saying."""

CANCEL = "\x03"
"""The line that stands for Ctrl-C. It drops a statement that is half typed, and ends a list of `commands`."""


class Key(NamedTuple):
    """One thread of one rank, which has a pdb of its own."""

    proc: str
    thread: int


class Order(enum.Enum):
    CONTINUE = enum.auto()
    SKIP = enum.auto()
    """Continue, and never stop on this line again during the call."""
    ABORT = enum.auto()
    """End the cell or the call."""


class Complete(NamedTuple):
    text: str
    reply_to: Port[list[str]]


Input = str | Order | Complete


class DebugSessionInfo(NamedTuple):
    rank: int
    coords: dict[str, int]
    hostname: str
    actor_id: str
    function: str
    lineno: int


class Session(NamedTuple):
    key: Key
    inbox: Port[Input]
    actor_id: str
    rank: int
    coords: dict[str, int]
    hostname: str
    mesh_size: int
    filename: str = ""
    lineno: int = 0
    function: str = ""
    source: str = ""
    error: str | None = None
    """In a post-mortem, what was raised."""
    prompt: str | None = None
    """What pdb is waiting with. None while the rank is running."""
    output: str = ""
    """All that pdb has written since its last input."""

    @property
    def actor_name(self) -> str:
        return "_".join(self.actor_id.rpartition("-")[0].split())

    @property
    def is_stopped(self) -> bool:
        return self.prompt is not None

    def info(self) -> DebugSessionInfo:
        function = f"{PurePath(self.filename).stem}.{self.function}"
        return DebugSessionInfo(self.rank, self.coords, self.hostname, self.actor_id, function, self.lineno)


class Reply(NamedTuple):
    """What became of a session that was sent a line."""

    session: Session
    ending: str | None = None
    """If the session is over: "continued", "finished", or how its process ended."""
