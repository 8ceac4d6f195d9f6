"""The IPython shell of a rank. It keeps no history, and hands results and errors over instead of printing them.

Importing this module builds the shell, so that the fork server does that once for all ranks.
"""

import ast
import asyncio
import contextlib
import functools
import inspect
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, cast

import psutil
from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from traitlets.config import Config

from monarch.hosts import family
from monarch.logs.tagging import flush_streams
from monarch.runtime import sources
from monarch_kernel.installs import Installs, is_install
from monarch_kernel.plain_cells import is_plain
from monarch_kernel.protocol import Bundle
from monarch_kernel.publisher import Publisher, portable

_LAST_VALUE = "__last_value__"


class _Compiler(CachingCompiler):
    next_name: str | None = None

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        """IPython's own keeps every cell for ever."""
        # Used once, so that a cell that a magic runs within this one gets a name of its own.
        name, self.next_name = self.next_name, None
        name = name or self.get_code_name(raw_code or transformed_code, transformed_code, number)
        sources.lend(name, transformed_code)
        return name


class _DisplayHook(DisplayHook):
    exec_result: Any = None  # Not a trait, which is slow to set.

    def __call__(self, result: object = None) -> None:
        shell.take_result(result)


class RankShell(InteractiveShell):
    error: BaseException | None = None
    """What ended the last cell. It keeps that cell's frames alive."""
    value: Any = None
    display: Bundle | None = None
    before_code: Callable[[], None] = staticmethod(lambda: None)
    after_code: Callable[[], None] = staticmethod(lambda: None)
    display_pub: Publisher
    installs: Installs

    # Not traits, which are slow to set.
    last_execution_result: Any = None
    last_execution_succeeded: Any = True

    _source = ""
    _keeps_value = False
    _is_formatting = False
    _is_running = False

    def execute(self, source: str, filename: str, keeps_value: bool) -> None:
        """Run a cell, and leave the result in `error`, and `value` or `display`."""
        self._source, self._keeps_value = source, keeps_value
        try:
            # IPython drops leading blank lines, which would shift line numbers.
            blank_lines = source[: len(source) - len(source.lstrip())].count("\n")
            self._source = code = "\n" * blank_lines + self.transform_cell(source)
        except Exception as error:  # Transformers are user code. It is the cell's error.
            self.error = error
            return
        self.compile.next_name = filename  # type: ignore[attr-defined]
        earlier = _children() if code.lstrip().startswith("get_ipython().run_cell_magic(") else None
        cell = self.run_cell_async(source, transformed_cell=code)
        try:
            if ("await" in code or "async" in code) and self.should_run_async(source, transformed_cell=code):
                result = self._run_in_loop(cell)
            else:
                result = _run_without_loop(cell)
        except RecursionError as error:  # From parsing. IPython catches only the other errors of that.
            cell.close()
            self.error, result = error.with_traceback(None), None
        if earlier is not None:
            self._end_stopped_script(earlier)
        self.events.trigger("post_execute")
        self.events.trigger("post_run_cell", result)
        self.last_execution_result = None
        if isinstance(self.error, SystemExit) and not self.error.code and self._ended_in_last_statement(self.error):
            self.error = None  # As in a script's `sys.exit(main())`.

    def transform_cell(self, raw_cell: str) -> str:
        if is_plain(raw_cell, self):
            return raw_cell.removesuffix("\n") + "\n"
        return cast(str, super().transform_cell(raw_cell))

    def rehearse(self) -> None:
        """Have IPython import, compile and build what it leaves until the first cell."""
        _run_without_loop(self.run_cell_async("pass", transformed_cell=self.transform_cell(" pass")))
        self.last_execution_result = None

    def take_result(self, result: object) -> None:
        if self._keeps_value:
            self.value = result
        elif result is not None and not (
            ";" in self._source and DisplayHook.semicolon_at_end_of_expression(self._source)
        ):
            self.display = self.bundle(result)

    def bundle(self, value: object) -> Bundle | None:
        self._is_formatting = True
        try:
            data, metadata = self.display_formatter.format(value)  # type: ignore[union-attr]
        finally:
            self._is_formatting = False
        return portable(data, metadata) if data else None

    async def run_ast_nodes(
        self,
        nodelist: list[ast.stmt],
        cell_name: str,
        interactivity: str = "",
        compiler: Any = compile,
        result: Any = None,
    ) -> bool:
        """Run a cell as one piece of code, so that pdb can step from one statement to the next.

        Stop interrupts only what runs below this, or below `_run_in_loop`.
        """
        if nodelist and isinstance(last := nodelist[-1], ast.Expr):
            target = ast.copy_location(ast.Name(_LAST_VALUE, ast.Store()), last)
            nodelist = [*nodelist[:-1], ast.copy_location(ast.Assign([target], last.value), last)]
        is_outermost, self._is_running = not self._is_running, True
        try:
            with self.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
                code = self.compile(ast.Module(nodelist, []), cell_name, "exec")  # type: ignore[arg-type]
            sources.keep_for(code)
            self.before_code()
            try:
                ran = eval(code, self.user_global_ns, self.user_ns)
                if code.co_flags & inspect.CO_COROUTINE:
                    await ran
            finally:
                if is_outermost:
                    self.after_code()
            if _LAST_VALUE in self.user_ns:
                sys.displayhook(self.user_ns.pop(_LAST_VALUE))
        except BaseException as error:  # User code: it is the cell's error.
            self._fail(error)
            if result:
                result.error_in_exec = error
            return True
        finally:
            self._is_running = not is_outermost
        return False

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        """Magics such as %run catch errors and call this. The cell has failed all the same."""
        error = (exc_tuple or sys.exc_info())[1]
        if self._is_formatting and isinstance(error, Exception):
            traceback.print_exception(error)
        else:
            self._fail(error)

    def _fail(self, error: BaseException | None) -> None:
        if self.error is None:
            self.error = error

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def system(self, cmd: str) -> None:
        """Run `!cmd` on the rank's own descriptors. Stop ends the command, all that it started, and the cell."""
        flush_streams()
        command = self.var_expand(cmd, depth=1)
        self.user_ns["_exit_code"] = self.installs.run(command, _call) if is_install(command) else _call(command)

    def _end_stopped_script(self, earlier: set[int]) -> None:
        """On Stop, %%bash and its like signal only the interpreter, leave it running, and report it as failed."""
        if isinstance(self.error, subprocess.CalledProcessError) and type(self.error.__context__) is KeyboardInterrupt:
            for child in _children() - earlier:  # Its orphans too, as the rank adopts those.
                _kill_tree(child)
            self.error = KeyboardInterrupt().with_traceback(self.error.__traceback__)

    def ask_exit(self) -> None:
        raise SystemExit("a rank does not exit; `%monarch stop` ends the mesh")

    def enable_gui(self, gui: str | None = None) -> None:
        """There is no screen. matplotlib calls this all the same."""

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def _run_in_loop(self, cell: Coroutine[Any, Any, ExecutionResult]) -> ExecutionResult | None:
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(cell)
        was_interrupted = False
        while not task.done():
            try:
                self._loop.run_until_complete(task)
            except KeyboardInterrupt, SystemExit, asyncio.CancelledError:
                # The cell was waiting. Left as it is, it would carry on during the next one.
                was_interrupted = True
                task.cancel()
        if was_interrupted and (task.cancelled() or isinstance(self.error, asyncio.CancelledError)):
            self.error = KeyboardInterrupt().with_traceback(
                self.error.__traceback__ if self.error is not None else None
            )
        return None if task.cancelled() else task.result()

    def _ended_in_last_statement(self, error: BaseException) -> bool:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is self.user_ns]
        return bool(lines) and lines[0] >= ast.parse(self._source).body[-1].lineno


def _call(command: str) -> int:
    with subprocess.Popen(command, shell=True, executable=os.environ.get("SHELL"), process_group=0) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            _kill_tree(process.pid)  # torchrun's workers, for one, are outside the group.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def _kill_tree(root: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for pid in [root, *(each.pid for each in psutil.Process(root).children(recursive=True))]:
            family.kill(pid)


def _children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def _run_without_loop(cell: Coroutine[Any, Any, ExecutionResult]) -> ExecutionResult:
    try:
        cell.send(None)
    except StopIteration as returned:
        result: ExecutionResult = returned.value
        return result
    raise RuntimeError("a cell without `await` was suspended")


INTERRUPTIBLE = frozenset({RankShell.run_ast_nodes.__code__, asyncio.BaseEventLoop.run_until_complete.__code__})

shell: RankShell = RankShell.instance(
    config=Config(HistoryManager={"enabled": False}, Completer={"use_jedi": False}),
    compiler_class=_Compiler,
    displayhook_class=_DisplayHook,
    display_pub_class=Publisher,
    display_page=True,
)
