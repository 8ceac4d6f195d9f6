"""A front end's connection to a coordinator: asking, following work as it goes on, and passing on Stop."""

import contextlib
import functools
import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from monarch.hosts.client import host_client
from monarch.logs.printer import write
from monarch.runtime import actor_mesh, addresses
from monarch.runtime.errors import ActorError, SupervisionError
from monarch.runtime.future import Future
from monarch.runtime.liveness import ProcessId
from monarch.runtime.node import local_node
from monarch.runtime.port import Port, open_port
from monarch.runtime.serialize import Payload
from monarch.runtime.shape import Extent, Shape
from monarch_kernel import registry
from monarch_kernel.coordinator import Coordinator
from monarch_kernel.errors import MonarchError, interruption
from monarch_kernel.protocol import Event, Notice, Progress, Text
from monarch_kernel.registry import Record
from monarch_kernel.screen import ProgressLine

T = TypeVar("T")

ONE_PROC = Shape.whole(Extent([], []))

# The coordinator gives up on ranks well before this. It is for when the coordinator itself is held up.
_STOP_SECONDS = 8.0
_STOP, _DONE = "stop", "done"

_notices: deque[str] = deque()


def show_notices() -> None:
    """Print what has happened between cells. From a thread, it could land in no cell at all."""
    while _notices:
        write(2, _notices.popleft() + "\n")


class Link:
    def __init__(self, record: Record) -> None:
        if record.version != registry.VERSION:
            raise MonarchError(
                f"The mesh {record.name} was started by version {record.version}, and this is {registry.VERSION}. "
                f"Use that version with it, or end it with `monarch stop {record.name}`."
            )
        if not record.address:
            raise MonarchError(f"The mesh {record.name} is still starting. Try again in a moment.")
        self.record = record
        self.coordinator = actor_mesh.reference(record.actor_id, Coordinator, ONE_PROC, [record.address])
        self.port: Port[Event] = open_port(self._take_between_cells)
        self._printer = host_client().printer
        if record.agent and (agent := addresses.agent_of(record.address)):
            local_node().watch_agent(agent, record.agent)

    @property
    def has_ended(self) -> bool:
        return self.record.address in local_node().ended

    def attach(self) -> None:
        self.answer(self.coordinator.attach.call_one(self.port, ProcessId.of(os.getpid())))

    def answer(self, reply: Future[T]) -> T:
        """Wait for the coordinator, and raise its refusals as they are."""
        try:
            return reply.get()
        except ActorError as error:
            raise (error.exception if isinstance(error.exception, MonarchError) else error) from None
        except SupervisionError as error:
            how = f"its coordinator {error.proc_ended}" if error.proc_ended else str(error)
            raise MonarchError(
                f"The mesh {self.record.name} has ended: {how}. `%monarch start` starts a new one."
            ) from None
        finally:
            show_notices()

    def follow(self, begin: Callable[[Port[Event]], Future[T]], stop_interrupts: bool = True) -> T:
        """Start some work, and show its output until it ends. Stop interrupts the work, or only the following."""
        show_notices()
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        follower: Port[Event] = open_port(inbox.put)
        progress = ProgressLine()
        deadline: float | None = None
        try:
            with _stop_goes_to(inbox):
                reply = begin(follower)
                reply.when_done(functools.partial(inbox.put, _DONE))
                while (item := inbox.get(timeout=deadline and max(0, deadline - time.monotonic()))) is not _DONE:
                    if item is not _STOP:
                        _show(item.load(), progress)
                    elif stop_interrupts:
                        self.coordinator.interrupt.call_one(self.port)
                        deadline = deadline or time.monotonic() + _STOP_SECONDS
                    else:
                        raise interruption("No longer following. The cell goes on: `%monarch interrupt` stops it.")
        except queue.Empty:
            raise interruption(
                "The mesh is still at work. `%monarch wait` follows it, and `%monarch restart` starts it afresh."
            ) from None
        finally:
            follower.close()
            progress.clear()
        return self.answer(reply)

    def flush(self) -> None:
        """Wait until the output that has arrived between cells has been printed."""
        printed = threading.Event()
        self._printer.soon(printed.set)
        printed.wait()

    def _take_between_cells(self, payload: Payload) -> None:
        event = payload.load()  # Our own plain tuples, which run no user code.
        if isinstance(event, Notice):
            _notices.append(event.text)
        else:
            self._printer.soon(functools.partial(write, *event))


def _show(event: Event, progress: ProgressLine) -> None:
    if isinstance(event, Text):
        write(*event)
    elif isinstance(event, Progress):
        progress.update(event)


@contextlib.contextmanager
def _stop_goes_to(inbox: "queue.SimpleQueue[Any]") -> Iterator[None]:
    """A KeyboardInterrupt could land anywhere, and lose a line of output or the Stop itself."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: inbox.put(_STOP))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
