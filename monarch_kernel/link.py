"""A front end's connection to a coordinator: asking, following work as it goes on, and passing on Stop."""

import contextlib
import contextvars
import functools
import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from monarch.debugger import program
from monarch.debugger.client import controller_at
from monarch.debugger.console import Console
from monarch.debugger.protocol import Reply
from monarch.hosts.client import host_client
from monarch.logs.terminal import write
from monarch.runtime import actor_mesh, addresses
from monarch.runtime.errors import ActorError, SupervisionError
from monarch.runtime.future import Future
from monarch.runtime.ipython import interactive_shell
from monarch.runtime.liveness import ProcessId
from monarch.runtime.node import local_node
from monarch.runtime.port import Port, open_port
from monarch.runtime.serialize import Payload
from monarch.runtime.shape import ONE_PLACE
from monarch_kernel import registry
from monarch_kernel.coordinator import Coordinator
from monarch_kernel.errors import MonarchError, interruption
from monarch_kernel.gallery import Gallery
from monarch_kernel.protocol import Aside, Display, Event, Notice
from monarch_kernel.registry import Record
from monarch_kernel.view import Signal, View

# The coordinator gives up on ranks well before this. It is for when the coordinator itself is held up.
_STOP_SECONDS = 8.0

_REMEMBERED_CELLS = 256

_STOP, _DONE, _BREAKPOINT = Signal

_notices: deque[str] = deque()


def show_notices() -> None:
    """Print what has happened between cells. From a thread, it could land in no cell at all."""
    while _notices and threading.current_thread() is threading.main_thread():
        write(2, _notices.popleft() + "\n")


class Link:
    def __init__(self, record: Record) -> None:
        registry.require_same_version(record.name, record.version)
        if not record.address:
            raise MonarchError(f"The mesh {record.name} is still starting. Try again in a moment.")
        self.record = record
        self.coordinator = actor_mesh.reference(record.actor_id, Coordinator, ONE_PLACE, [record.address])
        self.port: Port[Event] = open_port(self._take_between_cells)
        self._printer = host_client().printer
        self.debugger = controller_at(record.address)
        self._stops: Port[Reply] = open_port(self._take_stop)
        self._inbox: queue.SimpleQueue[Any] | None = None
        self._has_invited = False
        self._gallery = Gallery()
        self._last_cell = 0
        self._last_input: int | None = None
        self._contexts: dict[int, contextvars.Context] = {}
        """Jupyter puts what is written within a cell's context under that cell."""
        if record.agent and (agent := addresses.agent_of(record.address)):
            local_node().watch_process(agent, record.agent)

    @property
    def has_ended(self) -> bool:
        return self.record.address in local_node().ended

    def is_answering(self) -> bool:
        """Unlike `has_ended`, this knows of an end that was only a moment ago."""
        agent = self.record.agent
        return not self.coordinator.info.call_one().exception() and (agent is None or agent.is_alive())

    def attach(self) -> None:
        self._last_cell = self.answer(self.coordinator.attach.call_one(self.port, ProcessId.of(os.getpid())))
        self.debugger.listen.broadcast(self._stops)

    def label_cell(self) -> int:
        """The number beside the cell that is running here, unless the mesh has already had one as high."""
        shell = interactive_shell()
        number = shell.displayhook.prompt_count if shell else None
        if number is None or number != self._last_input:
            self._last_cell, self._last_input = max(number or 0, self._last_cell + 1), number
        self._contexts[self._last_cell] = contextvars.copy_context()
        if len(self._contexts) > _REMEMBERED_CELLS:
            del self._contexts[next(iter(self._contexts))]
        return self._last_cell

    def close(self) -> None:
        self.debugger.listen.broadcast(self._stops, False)
        self._stops.close()
        self.port.close()

    def answer[T](self, reply: Future[T]) -> T:
        """Wait for the coordinator, and raise its refusals as they are."""
        try:
            return reply.get()
        except ActorError as error:
            raise (error.exception if isinstance(error.exception, MonarchError) else error) from None
        except SupervisionError as error:
            how = f"its coordinator {error.proc_ended}" if error.proc_ended else str(error)
            how += ", as by `monarch stop` or for lack of memory" * (error.proc_ended == "was killed by SIGKILL")
            raise MonarchError(
                f"The mesh {self.record.name} has ended: {how}. `%monarch start` starts a new one."
            ) from None
        finally:
            show_notices()

    def follow[T](self, begin: Callable[[Port[Event]], Future[T]], stop_interrupts: bool = True) -> T:
        """Start some work, and show its output until it ends. Stop interrupts the work, or only the following."""
        deadline: float | None = None
        # A KeyboardInterrupt could land anywhere, and lose a line of output or the Stop itself.
        with self._viewing() as view, _on_stop(lambda *_: view.inbox.put(_STOP)):
            reply = begin(view.port)
            reply.when_done(functools.partial(view.inbox.put, _DONE))
            # Ranks may have stopped while nobody was following. Stop within `_prompt` would end the cell.
            if not stop_interrupts and self.answer(self.debugger.sessions.call_one()):
                view.inbox.put(_BREAKPOINT)
            try:
                while (sign := view.show_until_signal(deadline)) is not _DONE:
                    if sign is _BREAKPOINT and (deadline or not self._prompt(view)):
                        continue
                    if sign is _STOP and not stop_interrupts:
                        raise interruption("No longer following. The cell goes on: `%monarch interrupt` stops it.")
                    self.coordinator.interrupt.call_one(self.port)
                    deadline = deadline or time.monotonic() + _STOP_SECONDS
            except queue.Empty:
                raise interruption(
                    "The mesh is still at work. `%monarch wait` follows it, and `%monarch restart` starts it afresh."
                ) from None
        return self.answer(reply)

    def debug(self) -> tuple[list[int], bool]:
        """Prompt for the ranks that have stopped or can be paused.

        Returns the ranks that are left for a post-mortem instead, and whether the user wants the cell ended.
        """
        with self._viewing() as view:
            suspects = self.answer(self.coordinator.prepare_debugging.call_one(self.port, view.port))
            return suspects, not suspects and self._prompt(view, stays=True)

    def flush(self) -> None:
        """Wait until all that actors and threads have printed so far has been shown."""
        self.coordinator.show_output.call_one().exception()
        self._printer.flush()

    @contextlib.contextmanager
    def _viewing(self) -> Iterator[View]:
        show_notices()
        view = View(self._gallery)
        self._inbox, self._has_invited = view.inbox, False
        try:
            yield view
        finally:
            self._inbox = None
            view.close()

    def _prompt(self, view: View, stays: bool = False) -> bool:
        """Returns whether the user wants the cell ended."""
        if not interactive_shell() and not stays:
            return False

        def show_output() -> None:
            self.coordinator.show_output.call_one().exception()
            view.show_arrived()

        view.console = view.console or Console(self.debugger, program.screen_here())
        try:
            with _on_stop(signal.default_int_handler):
                return program.prompt_in_cell(view.console, show_output, stays)
        except SupervisionError:
            return False  # The mesh has ended, as its reply will say.

    def _take_stop(self, payload: Payload) -> None:
        reply: Reply = payload.load()
        is_interactive = interactive_shell()
        if not reply.session.is_stopped:
            return
        if is_interactive and (inbox := self._inbox):
            inbox.put(_BREAKPOINT)
        elif not self._has_invited:
            self._has_invited = True
            if is_interactive:
                _notices.append(program.invitation(reply, "%monarch debug").rstrip())
            else:
                invitation = program.invitation(reply, f"monarch debug {self.record.name}")
                self._printer.soon(functools.partial(write, 2, invitation))

    def _take_between_cells(self, payload: Payload) -> None:
        event = payload.load()  # Our own plain tuples, which run no user code.
        if isinstance(event, Notice):
            _notices.append(event.text)
        else:
            context = self._contexts.get(event.cell) or contextvars.Context()
            self._printer.soon(functools.partial(context.run, self._show_aside, event))

    def _show_aside(self, aside: Aside) -> None:
        for event in aside.events:
            if isinstance(event, Display):
                self._gallery.show(event)
            else:
                write(*event)


@contextlib.contextmanager
def _on_stop(handle: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
