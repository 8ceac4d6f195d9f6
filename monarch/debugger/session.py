"""pdb on a rank, with the controller in place of a terminal. Each thread that stops gets one."""

import bdb
import contextlib
import inspect
import io
import linecache
import os
import queue
import rlcompleter
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import Any, NoReturn

from monarch.debugger.client import controller_at
from monarch.debugger.protocol import CANCEL, Complete, Input, Key, Order, Session
from monarch.debugger.thread_pdb import ThreadPdb, outside_tracing
from monarch.logs import tagging
from monarch.runtime import addresses, frames
from monarch.runtime.context import Context, Instance, context
from monarch.runtime.errors import summarize
from monarch.runtime.future import is_done_within
from monarch.runtime.node import local_node
from monarch.runtime.port import Port, open_port
from monarch.runtime.serialize import Payload

_CHECK_SECONDS = 1.0
_SUSPENDING = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

interrupt_main_thread: Callable[[], NoReturn] | None = None
"""Set by an actor that runs cells, for which ending a call means what Stop does."""

_local = threading.local()
_debuggers: weakref.WeakSet[RankDebugger] = weakref.WeakSet()


class _Aborted(BaseException):
    """Leaves pdb's loop, which would swallow a KeyboardInterrupt."""


def debugger_for(actor: Instance) -> RankDebugger:
    """This thread's debugger. It lasts until the current call returns, or else until the thread ends."""
    if not hasattr(_local, "holder"):
        _local.holder = _Holder(RankDebugger(actor))
    debugger: RankDebugger = _local.holder.debugger
    call = context()
    if call.actor_instance.root and call not in debugger.calls:
        debugger.calls.add(call)
        call.on_exit = lambda error: debugger.leave_call(call, error)
    return debugger


def is_any_stopped() -> bool:
    return any(debugger.is_stopped for debugger in list(_debuggers))


class _Holder:
    """Only the thread's own storage refers to it, so it goes at once when the thread ends."""

    def __init__(self, debugger: RankDebugger) -> None:
        self.debugger = debugger
        weakref.finalize(self, debugger.close).atexit = False


class RankDebugger(ThreadPdb):
    def __init__(self, actor: Instance) -> None:
        self._written = io.StringIO()
        super().__init__(stdin=self, stdout=self._written)
        self.calls: set[Context] = set()
        self.is_stopped = False
        self._pid, self._root = os.getpid(), actor.root
        self._controller = controller_at(actor.root)
        self._inbox: queue.SimpleQueue[Payload] = queue.SimpleQueue()
        inbox: Port[Input] = open_port(self._inbox.put)
        key, place = Key(local_node().address, threading.get_ident()), actor.place
        self._session = Session(
            key, inbox, actor.mesh_id, place.rank, dict(place), socket.gethostname(), place.extent.nelements
        )
        self._asked_at = ("", 0)
        self._skipped: set[tuple[str, int]] = set()
        self._was_asked_for = self._has_continued = self._was_aborted = False
        self._is_answering = False
        """Whether a console waits for what pdb writes."""
        self._order: Order | None = None
        self.currentbp = 0
        _debuggers.add(self)

    def stop_soon(self, frame: FrameType, header: str | None, commands: Iterable[str] | None) -> None:
        """As `breakpoint()` does: once the call has returned, on the same line."""
        if self._accepts_stop(frame, header):
            self.set_trace(frame, commands=commands)

    async def stop_in_task(self, frame: FrameType, header: str | None, commands: Iterable[str] | None) -> None:
        """As `pdb.set_trace_async()` does, after which the prompt takes `await`."""
        if self._accepts_stop(frame, header):
            await self.set_trace_async(frame, commands=commands)

    def stop_now(self, frame: FrameType) -> None:
        """Stop in the middle of a line, even one that is waiting. It carries on from there."""
        frame = outside_tracing(frame)
        if self._accepts_stop(frame):
            self.interact_at(frame)
            if not self._has_continued or self.breaks:
                self.trace_from(frame)

    def post_mortem(self, error: BaseException | None, traceback: TracebackType | None = None) -> None:
        if self.is_stopped:
            return
        self.stop_trace()
        self._was_asked_for, self._asked_at = True, ("", 0)
        summary = "an error" if error is None else summarize(error)
        self._session = self._session._replace(error=summary)
        self.message(summary)
        self.reset()
        # Given the error itself, pdb has `$_exception`, and `exceptions` for its causes.
        is_errors_own = error is not None and traceback in (None, error.__traceback__)
        with contextlib.suppress(bdb.BdbQuit):
            self.interaction(None, error if is_errors_own else traceback)
        self._session = self._session._replace(error=None)

    def leave_call(self, call: Context, error: BaseException | None) -> None:
        self.calls.discard(call)
        if not self.calls:
            self.stop_trace()
        if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit) and not self._was_aborted:
            self.post_mortem(error)
        if not self.calls:
            self.let_go()
            del _local.holder

    def close(self) -> None:
        if os.getpid() == self._pid:
            _debuggers.discard(self)
            if not _debuggers:  # All debuggers of a process share one list of breakpoints.
                bdb.Breakpoint.clearBreakpoints()
            self._session.inbox.close()
            self._controller.ended.broadcast(self._session._replace(output=self._take_written()), "finished")

    # What follows is called by pdb.

    def interaction(self, frame: FrameType | None, tb_or_exc: Any) -> None:
        is_wanted = self._was_asked_for or bool(self.currentbp)
        if not self._was_asked_for and frame:
            self._asked_at = (frame.f_code.co_filename, frame.f_lineno)
        self._was_asked_for = self._has_continued = False
        self.currentbp = 0
        # An order that came while the rank was stepping was meant for this stop, but not for a breakpoint.
        orders = [self._inbox.get().load() for _ in range(self._inbox.qsize())]
        self._is_answering &= not orders
        if os.getpid() != self._pid or (Order.CONTINUE in orders and not is_wanted):
            self.set_continue()
            self._take_written()
            return
        self.is_stopped = True
        try:
            super().interaction(frame, tb_or_exc)
        except _Aborted:
            self._abort()
        finally:
            self.is_stopped = False
        session = self._session._replace(output=self._take_written(), prompt=None)
        if self._has_continued:
            self._controller.ended.broadcast(session, "continued")
        else:
            self._written.write(session.output)

    def cmdloop(self, intro: Any = None) -> None:
        try:
            super().cmdloop(intro)
        except KeyboardInterrupt:
            raise _Aborted from None

    def postcmd(self, stop: bool, line: str) -> bool:
        if self.cmdqueue:  # The last in the queue shows the place, which is for the prompt.
            self._print_unasked()
        return stop

    def readline(self) -> str:
        written = self._take_written()
        prompt = self.prompt if written.endswith(self.prompt) else written.rpartition("\n")[2]
        received = self._order or self._ask(prompt, written.removesuffix(prompt))
        self._order = None
        # Within a statement or a list of `commands`, the end of input leads back to the prompt. There, it would quit.
        is_within = prompt != self.prompt or self.commands_defining
        if isinstance(received, str):
            self._is_answering = True
            return "" if is_within and received == CANCEL else received + "\n"
        if is_within:
            self._order = received
            return ""
        if received is Order.ABORT:
            raise _Aborted
        if received is Order.SKIP:
            self._skipped.add(self._asked_at)
        return "continue\n"

    def set_continue(self) -> None:
        self._has_continued, self._is_answering = True, False
        super().set_continue()

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and _is_visible(frame)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        super().user_return(frame, return_value)
        callers = [each for each, _ in traceback.walk_stack(frame)][1:]
        if not frame.f_code.co_flags & _SUSPENDING and not any(map(_is_visible, callers)):
            self.set_continue()  # There is nothing of the user's to step into.
            self._controller.ended.broadcast(self._session, "finished")

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        shown = list(frames.visibility(frame.f_code.co_filename for frame, _ in stack))
        if not any(shown[: index + 1]):
            return stack, index
        visible = [entry for entry, is_shown in zip(stack, shown, strict=True) if is_shown]
        index = sum(shown[: index + 1]) - 1
        for filename in {frame.f_code.co_filename for frame, _ in visible}:
            self._fetch_source(filename)
        if sys.gettrace() is None:  # After an error or a pause, begin at the user's own line. `d` goes deeper.
            own = [at for at in range(index + 1) if frames.is_users(visible[at][0].f_code.co_filename)]
            index = own[-1] if own else index
        return visible, index

    def do_clear(self, arg: str) -> Any:
        """cl(ear) [filename:lineno | bpnumber ...]: clear breakpoints, or all of them."""
        # pdb would ask for confirmation on the real stdin.
        return super().do_clear(arg) if arg else self.message(self.clear_all_breaks() or "Deleted all breakpoints")

    def do_run(self, arg: str) -> None:
        """Not available on a rank."""
        self.error("This command is not available on a rank. Statements can be typed as they are.")

    do_cl = do_clear
    # `debug` starts a plain pdb, which would swallow Stop.
    do_restart = do_interact = do_debug = do_run

    def _accepts_stop(self, frame: FrameType, header: str | None = None) -> bool:
        place = (frame.f_code.co_filename, frame.f_lineno)
        if self.is_stopped or place in self._skipped:
            return False
        self._was_asked_for, self._asked_at = True, place
        if header is not None:
            self.message(header)
            self._print_unasked()
        return True

    def _print_unasked(self) -> None:
        """A header, or what a breakpoint's commands show, is the rank's own output: there may never be a prompt."""
        if not self._is_answering:
            print(self._take_written(), end="", flush=True)

    def _ask(self, prompt: str, output: str) -> str | Order:
        frame, line = self.stack[self.curindex]
        code = frame.f_code
        self._session = self._session._replace(
            filename=code.co_filename,
            lineno=line,
            function=code.co_name,
            source=linecache.getline(code.co_filename, line).strip(),
        )
        tagging.pause()
        self._controller.stopped.broadcast(self._session._replace(prompt=prompt, output=output))
        while isinstance(received := self._receive(), Complete):
            received.reply_to.send(self._completions(received.text, frame))
        return received

    def _take_written(self) -> str:
        written = self._written.getvalue()
        self._written.seek(0)
        self._written.truncate()
        return written

    def _receive(self) -> Input:
        while True:
            try:
                received: Input = self._inbox.get(timeout=_CHECK_SECONDS).load()
                return received
            except queue.Empty:
                if self._has_lost_controller():
                    print("The program that this debugger reported to has gone. Continuing.", file=sys.stderr)
                    self.clear_all_breaks()
                    return Order.SKIP

    def _has_lost_controller(self) -> bool:
        return self._root in local_node().ended or not addresses.may_be_alive(self._root, local_node().address)

    def _abort(self) -> None:
        self._was_aborted = True
        self.let_go()
        self._controller.ended.broadcast(self._session, "finished")
        if interrupt_main_thread and threading.current_thread() is threading.main_thread():
            interrupt_main_thread()
        if self.calls:
            raise bdb.BdbQuit("the call was ended in the debugger")

    def _fetch_source(self, filename: str) -> None:
        if not filename.startswith("<") and not linecache.getlines(filename):
            reply = self._controller.source.call_one(filename)
            if is_done_within(reply, _CHECK_SECONDS) and (lines := reply.get()):
                linecache.cache[filename] = (0, None, list(lines), filename)

    def _completions(self, text: str, frame: FrameType) -> list[str]:
        completer = rlcompleter.Completer({**frame.f_globals, **frame.f_locals})
        try:
            if text.startswith("$"):
                return self.complete_p(text, text, 0, len(text))
            matches = completer.attr_matches(text) if "." in text else completer.global_matches(text)
        except Exception:  # Reading attributes runs user code. There is then nothing to offer.
            return []
        return [match.rstrip("(): ") for match in matches]


def _is_visible(frame: FrameType | None) -> bool:
    while frame and frames.is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not frames.is_hidden(frame.f_code.co_filename) and not _is_entry(frame)


def _is_entry(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_code.co_filename == "<string>"
