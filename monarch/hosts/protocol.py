"""What an agent, its fork servers and its procs agree on."""

import os
import signal

from monarch.runtime.addresses import path_of

STARTED = "started"  # with the pid
EXITED = "exited"  # with how, as in "was killed by SIGKILL"

DUMP_SIGNAL = signal.SIGUSR2
"""Makes a proc that has a `dump_path` write its stacks there, even while native code holds the GIL."""


def dump_path(proc: str) -> str:
    return f"{path_of(proc)}-stack"


def pipe_path(proc: str, descriptor: int) -> str:
    """The named pipe that a proc takes as its stdout (1) or stderr (2)."""
    return f"{path_of(proc)}-{descriptor}"


def finish_starting(proc: str) -> None:
    """The proc has its pipes open, so the name of one is free to serve as a sign."""
    os.unlink(pipe_path(proc, 2))


def is_starting(proc: str) -> bool:
    return os.path.exists(pipe_path(proc, 2))
