"""An agent's look at its procs from outside, which works whatever they are doing. Procs are given with their pids."""

import contextlib
import os
import time
from collections.abc import Mapping

import psutil

from monarch.hosts.protocol import DUMP_SIGNAL, dump_path

_CPU_SAMPLE_SECONDS = 0.1
_DUMP_SECONDS = 0.2


def measure(pids: Mapping[str, int]) -> dict[str, tuple[float, int]]:
    """The CPU percentage and the memory of each."""
    processes, figures = {}, {}
    for proc, pid in pids.items():
        with contextlib.suppress(psutil.Error):
            processes[proc] = psutil.Process(pid)
            processes[proc].cpu_percent()
    time.sleep(_CPU_SAMPLE_SECONDS)
    for proc, process in processes.items():
        with contextlib.suppress(psutil.Error):
            cpu, usage = process.cpu_percent(), process.memory_full_info()
            # Procs share most of their pages with the fork server, which the resident size hides.
            figures[proc] = cpu, getattr(usage, "pss", usage.uss)
    return figures


def dump_stacks(pids: Mapping[str, int]) -> dict[str, str]:
    for proc, pid in pids.items():
        with contextlib.suppress(OSError):  # A proc with no file has no handler, and the signal would end it.
            os.truncate(dump_path(proc), 0)
            os.kill(pid, DUMP_SIGNAL)
    time.sleep(_DUMP_SECONDS)
    return {proc: take_dump(proc) for proc in pids}


def take_dump(proc: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(dump_path(proc), "r+") as file:
        dump = file.read()
        file.truncate(0)
        return dump
    return ""
