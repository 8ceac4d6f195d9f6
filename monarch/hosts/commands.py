"""A launcher's command, such as ssh or srun. The agent runs it, so that it ends properly however its owner does."""

import contextlib
import functools
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable

from monarch.hosts import family
from monarch.runtime.messages import RunCommand

# It ends by itself when its workers have, and a scheduler may be slow to take a cancellation.
_TERMINATE_AFTER, _KILL_AFTER = 1.0, 30.0


class Command:
    def __init__(self, request: RunCommand, selector: selectors.BaseSelector, tell: Callable[[str | int], None]):
        """`tell` gets each line of output, and then the exit code."""
        self.has_ended = False
        self._selector, self._tell = selector, tell
        self._unfinished = b""
        self._terminate_at = self._kill_at = float("inf")
        self._process = subprocess.Popen(
            request.command,
            bufsize=0,
            env=request.variables,
            cwd=request.directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Or srun would keep its job if the agent were killed.
            preexec_fn=functools.partial(family.die_with_parent, os.getpid(), signal.SIGTERM),
        )
        assert self._process.stdin and self._process.stdout
        self.pid, self._input, self._output = self._process.pid, self._process.stdin, self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._input.write(request.stdin)
        os.set_blocking(self._output.fileno(), False)
        selector.register(self._output, selectors.EVENT_READ, self._read)

    def end(self) -> None:
        if not self._input.closed:
            self._input.close()
            self._terminate_at, self._kill_at = (time.monotonic() + after for after in (_TERMINATE_AFTER, _KILL_AFTER))

    def check(self) -> None:
        if (code := self._process.poll()) is not None:
            self._read()
            self._close_output()
            self._input.close()
            self.has_ended = True
            self._tell(code)
        elif time.monotonic() > self._kill_at:
            self._process.kill()
        elif time.monotonic() > self._terminate_at:
            self._terminate_at = float("inf")
            self._process.terminate()

    def _read(self) -> None:
        if self._output.closed or (data := self._output.read()) is None:
            return
        *lines, self._unfinished = (self._unfinished + (data or b"\n")).split(b"\n")
        for line in filter(bytes.strip, lines):
            self._tell(line.decode(errors="replace").rstrip())
        if not data:
            self._close_output()

    def _close_output(self) -> None:
        if not self._output.closed:
            self._selector.unregister(self._output)
            self._output.close()
