"""Telling whether a process still lives."""

from typing import NamedTuple, Self

import psutil


class ProcessId(NamedTuple):
    """A pid with its start time, so that a later process with the same pid is not taken for it.

    It is polled. A lifeline pipe stays open in forked children, and older kernels have no pidfd.
    """

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, _start_time(psutil.Process(pid)))

    def is_alive(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            return abs(_start_time(process) - self.started) < 1.5 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


def _start_time(process: psutil.Process) -> float:
    # Counted from boot, because setting the clock moves both.
    return process.create_time() - psutil.boot_time()
