"""What a front end, the coordinator and the ranks say to each other. Nothing here needs torch."""

import enum
from typing import Any, NamedTuple

from monarch.collectives.ledger import Ledger
from monarch.launchers.launcher import Launched, Launcher, Needs
from monarch.runtime.messages import Additions, Environment, NewLog
from monarch.runtime.shape import Extent

Bundle = tuple[dict[str, Any], dict[str, Any]]
"""The data and metadata of a display, by MIME type."""


class Cluster(NamedTuple):
    """Where a mesh runs, if not on this machine."""

    target: str
    """As the user wrote it."""
    sizes: dict[str, int]
    """As the user gave them, which may be in part."""
    launcher: Launcher
    needs: Needs
    hosts: int


class Origin(NamedTuple):
    """What new ranks start in. `launched` are new hosts, in place of those at the positions `hosts`."""

    environment: Environment | Additions
    hosts: tuple[int, ...] = ()
    launched: Launched | None = None


class MeshSpec(NamedTuple):
    name: str
    extent: Extent
    backend: str
    """As asked for, so it may be "auto"."""
    variables: dict[str, str]
    threads: int | None
    """For each rank. None if the user has chosen."""
    log: NewLog = NewLog("", "")
    cluster: Cluster | None = None


class MeshInfo(NamedTuple):
    spec: MeshSpec
    backend: str
    device_type: str
    is_kept: bool


class Request(NamedTuple):
    """A cell, as the user asked for it."""

    source: str
    ranks: tuple[int, ...]
    token: str
    """Unique to this run. It names the cell's file, and the classes that it defines."""
    label: int
    """What the log calls the cell: the number beside it in the notebook."""
    keeps_value: bool = False
    timeout: float | None = None
    is_setup: bool = False
    is_post_mortem: bool = False
    """In place of running code, open the debugger on each rank's last error."""
    is_reload: bool = False


class Cell(NamedTuple):
    """A cell, as the ranks get it."""

    source: str
    filename: str
    token: str
    run: int
    """Counts every run on the mesh."""
    number: int
    """The run in which the cell was first run, which differs for a replayed one."""
    label: int
    period: int
    """Optimizer steps are compared within a period. It ends whenever the ranks are known to be in step."""
    keeps_value: bool
    is_post_mortem: bool
    replay_from: int | None = None
    """For a replaced rank that runs a setup cell alone: how many groups had been named before that cell."""
    child_store: int | None = 0
    """The number of the store in which the ranks' children are to meet. None if its host has been lost."""


class Frame(NamedTuple):
    filename: str
    line_number: int
    function: str
    text: str


class Ending(enum.Enum):
    COMPLETED = enum.auto()
    RAISED = enum.auto()
    INTERRUPTED = enum.auto()
    RELEASED = enum.auto()
    """It was waiting for other ranks, and the error is only the result of that."""


class Problem(NamedTuple):
    ending: Ending
    trace: str
    """The traceback, up to the final message."""
    message: str
    place: Frame | None
    waited_in: str | None


class Outcome(NamedTuple):
    """How a cell ended on one rank."""

    problem: Problem | None
    display: Bundle | None
    ledger: Ledger
    modules: dict[str, tuple[int, int] | None]
    """The versions of the user's files that it has loaded since its last outcome."""
    texts: frozenset[str] | None
    """Now and then: the cells whose text it still needs."""
    child_store: int
    """The first that it does not know to be used."""


class Probe(NamedTuple):
    """What a rank is doing at this moment."""

    ledger: Ledger
    stack: tuple[Frame, ...]
    """Outermost first. Empty when the rank is idle."""
    cpu_seconds: float
    gpu_bytes: int | None
    is_at_breakpoint: bool


class Failure(NamedTuple):
    summary: str
    report: str
    ranks: list[int]
    is_interruption: bool
    is_unmatched: bool
    """No rank raised: one only waited for another that was not taking part."""


class Report(NamedTuple):
    """How a cell ended on the mesh."""

    displays: list[tuple[list[int], Bundle]]
    failure: Failure | None


class RankStatus(NamedTuple):
    rank: int
    host: str
    pid: int
    state: str
    cpu_percent: float | None
    memory_bytes: int | None
    gpu_bytes: int | None


class Completing(NamedTuple):
    code: str
    cursor: int


class Describing(NamedTuple):
    name: str
    detail: int


class Suggestion(NamedTuple):
    """`text` would replace the code from `start` to `end`."""

    start: int
    end: int
    text: str
    kind: str


class Text(NamedTuple):
    descriptor: int
    text: str


ANONYMOUS = "?"
"""Begins the key of a display that has no id, and so is never updated."""


class Display(NamedTuple):
    key: str
    """The same on all ranks, and in each update."""
    showing: str | None
    """Tells apart the times that one key is displayed. None in an update."""
    bundles: dict[int, Bundle]
    remark: str
    size: int

    @property
    def is_update(self) -> bool:
        return self.showing is None


class Redraw(NamedTuple):
    """Clear the cell, and show again what the other ranks had shown."""

    events: list[Text | Display]
    is_followed: bool
    """New output comes next, so the cell need not be empty meanwhile."""


class Aside(NamedTuple):
    """Output of an actor, or of a thread that outlived its cell."""

    cell: int
    events: list[Text | Display]


class Bars(NamedTuple):
    """The lines that the ranks are still drawing."""

    rows: list[str]


class Progress(NamedTuple):
    text: str
    is_uneven: bool
    """Some ranks have finished and others have not."""
    seconds: int


class Notice(NamedTuple):
    """Something that happened between cells."""

    text: str


Event = Text | Display | Redraw | Aside | Bars | Progress | Notice
