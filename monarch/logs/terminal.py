"""This process's own stdout and stderr, below which a terminal has one line for progress bars."""

import contextlib
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from monarch.logs.format import STDERR, STDOUT
from monarch.runtime.ipython import interactive_shell

_ERASE = "\r\x1b[K"

_has_status = False


def kernel_shell() -> Any:
    """The shell, if this process is a Jupyter kernel."""
    shell = interactive_shell()
    return shell if hasattr(shell, "kernel") else None


def write(descriptor: int, text: str) -> None:
    if _has_status:
        draw_status([])
    _write(descriptor, text)


def draw_status(rows: Sequence[str]) -> None:
    """Show the first row until the next write. Without a terminal, only finished lines are shown."""
    global _has_status
    if (rows or _has_status) and sys.stderr and not sys.stderr.closed and sys.stderr.isatty():
        more = f" (+{len(rows) - 1} more)" if len(rows) > 1 else ""
        room = shutil.get_terminal_size().columns - len(more) - 1
        _has_status = bool(rows)
        _write(STDERR, _ERASE + (rows[0][:room] + more if rows else ""))


def _write(descriptor: int, text: str) -> None:
    stream = sys.stdout if descriptor == STDOUT else sys.stderr
    if stream is None:  # The process was started without it.
        return
    with contextlib.suppress(OSError, ValueError):  # As under `| head`: nobody is reading any more.
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
