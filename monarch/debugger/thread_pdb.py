"""pdb, made fit to be one of several in a process that lives on. What relies on pdb's insides is here."""

import bdb
import contextlib
import pdb
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_VARIABLES = "__pdb_convenience_variables"

# pdb swaps sys.stdout for the whole process while it runs a statement.
_running_statement = threading.RLock()


class _Variables(threading.local):
    """`$_frame` and its like. pdb looks for them in the globals, which threads share."""

    def __getitem__(self, name: str) -> object:
        return vars(self)[name]

    def __setitem__(self, name: str, value: object) -> None:
        vars(self)[name] = value

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))


_variables = _Variables()


class ThreadPdb(pdb.Pdb):
    displaying: dict[FrameType, dict[str, object]]
    enterframe: Any

    def __init__(self, stdin: Any, stdout: Any) -> None:
        # sys.monitoring has room for one debugger in a process, so a second thread to stop would evict the first.
        super().__init__(stdin=stdin, stdout=stdout, nosigint=True, readrc=False, backend="settrace")

    def interact_at(self, frame: FrameType) -> None:
        """Prompt with no trace event, as from a signal handler. The caller decides whether to `trace_from` there."""
        self.stop_trace()
        with self.set_enterframe(frame):
            self.reset()
            *_, (self.botframe, _) = traceback.walk_stack(frame)
            self.interaction(frame, None)

    def trace_from(self, frame: FrameType) -> None:
        for each, _ in traceback.walk_stack(frame):
            each.f_trace = self.trace_dispatch
        self.start_trace()

    def let_go(self) -> None:
        """Trace nothing more, and hold no frame of the user's, whose variables may be large."""
        self.forget()
        self.breaks = {}
        self.displaying.clear()
        self.set_continue()

    def set_trace(self, frame: FrameType | None = None, *, commands: Iterable[str] | None = None) -> None:
        """pdb's own would keep this debugger for good, and have `python -m pdb -p` refuse the process."""
        self.rcLines.extend(commands or ())
        bdb.Bdb.set_trace(self, frame)

    async def set_trace_async(self, frame: FrameType | None = None, *, commands: Iterable[str] | None = None) -> None:
        try:
            await super().set_trace_async(frame, commands=commands)
        except BaseException:  # After a quit or a cancellation, pdb would ignore the next one.
            self.async_shim_frame = self.async_awaitable = None
            raise

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        """`n`, and `c` with breakpoints set, pass over most calls. bdb takes twice as long to see that."""
        if event == "call" and self.stopframe not in (None, frame) and not self.break_anywhere(frame):
            return None
        return super().trace_dispatch(frame, event, arg)

    @contextlib.contextmanager
    def set_enterframe(self, frame: FrameType) -> Iterator[None]:
        """bdb's own is not undone by an exception, and every `set_trace` is ignored from then on."""
        self.enterframe = frame
        try:
            yield
        finally:
            self.enterframe = None

    def interaction(self, frame: FrameType | None, tb_or_exc: Any) -> None:
        try:
            super().interaction(frame, tb_or_exc)
        finally:
            vars(_variables).clear()

    def set_convenience_variable(self, frame: FrameType, name: str, value: object) -> None:
        frame.f_globals[_VARIABLES] = _variables
        _variables[name] = value

    def precmd(self, line: str) -> str:
        if self.curframe:  # Another thread takes them away when it resumes.
            self.curframe.f_globals[_VARIABLES] = _variables
        return super().precmd(line)

    def default(self, line: str) -> Any:
        """For an `await`, the result has pdb leave its loop."""
        with _running_statement:
            return super().default(line)

    def _read_code(self, line: str) -> Any:
        """All stopped threads get each line of a statement, so they must be able to read it together."""
        _running_statement.release()
        try:
            return super()._read_code(line)  # type: ignore[misc]
        finally:
            _running_statement.acquire()

    def forget(self) -> None:
        for frame, _ in self.stack:
            frame.f_globals.pop(_VARIABLES, None)
        super().forget()


def outside_tracing(frame: FrameType) -> FrameType:
    """While breakpoints are set, a signal mostly lands in the trace function. This is the frame that it traces."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_code is ThreadPdb.trace_dispatch.__code__ and each.f_back:
            return each.f_back
    return frame
