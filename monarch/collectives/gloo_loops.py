"""The threads of gloo's event loops. An idle one wakes every 10 ms, and closing a connection waits until it does.

So sixteen idle ranks would use over 1% of a core, and a recovery would take 10 ms for each rank.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from monarch.runtime.memory import libc

_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK = 29, 30
_DROWSY_NANOSECONDS = 200_000_000
_PROD_SECONDS = 0.0005
_CAN_PROD = sys.platform == "linux" and hasattr(libc, "tgkill")


@contextlib.contextmanager
def starting_drowsy() -> Iterator[None]:
    """Threads that this one starts may oversleep a timeout. Data still wakes them at once."""
    with contextlib.ExitStack() as restore:
        if _CAN_PROD and (slack := libc.prctl(_PR_GET_TIMERSLACK)) > 0:
            restore.callback(libc.prctl, _PR_SET_TIMERSLACK, ctypes.c_ulong(slack))
            libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_DROWSY_NANOSECONDS))
        yield


@contextlib.contextmanager
def kept_awake(after: float = 0) -> Iterator[None]:
    is_over = threading.Event()
    if _CAN_PROD:
        threading.Thread(target=_prod, args=(after, is_over), name="monarch-prod", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def awake_at(timeout: object) -> contextlib.AbstractContextManager[None]:
    """Around a wait with the user's timeout, which closes every connection before it raises."""
    is_set = isinstance(timeout, timedelta) and timeout
    return kept_awake(is_set.total_seconds()) if is_set else contextlib.nullcontext()


def running() -> list[int]:
    """Their ids."""
    found = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            if (thread / "comm").read_bytes() == b"gloo_tcp_loop\n":
                found.append(int(thread.name))
    return found


def _prod(after: float, is_over: threading.Event) -> None:
    """Interrupt their waits, with a signal that nothing else is likely to use."""
    if is_over.wait(min(after, threading.TIMEOUT_MAX)):
        return
    number = signal.SIGRTMAX - 7
    libc.signal(number, libc.getpid)  # A handler that does nothing. One in Python would disturb the main thread.
    loops = running()
    while not is_over.wait(_PROD_SECONDS):
        for loop in loops:
            libc.tgkill(os.getpid(), loop, number)
