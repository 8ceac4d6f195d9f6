"""Keeping track of descendants, so that none outlives its mesh.

The agent, the fork server and each proc adopt their own orphans. So a daemon stays below the proc that
started it for as long as that lives, and any unknown child of a server or agent is left over from a dead proc.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Collection, Iterator

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Works even while native code holds the GIL, which a watching thread would not."""
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)


def kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def reap() -> Iterator[tuple[int, int]]:
    """The pid and exit code of each child that has ended. A signal gives a negative code."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill children, then the orphans that this leaves us with, until only the spared ones remain."""
    while children := [child for child in psutil.Process().children() if child.pid not in spare]:
        doomed = [child for child in children if not _is_tracker(child)] or _outlasting(children)
        for child in doomed:
            kill(child.pid)
        # One that is stuck in the kernel, or that is another user's, must not hold us up.
        if _outlasting(doomed):
            for tracker in set(children).difference(doomed):
                with contextlib.suppress(psutil.Error):
                    tracker.kill()
            return


def _is_tracker(child: psutil.Process) -> bool:
    """multiprocessing's tracker frees shared memory once all who used it have gone, and then ends by itself."""
    with contextlib.suppress(psutil.Error):
        return any("multiprocessing.resource_tracker import" in word for word in child.cmdline())
    return False


def _outlasting(children: list[psutil.Process]) -> list[psutil.Process]:
    return psutil.wait_procs(children, timeout=1)[1]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
