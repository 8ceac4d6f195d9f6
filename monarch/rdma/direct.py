"""Copying straight between the memories of two processes on one Linux host, with no copy in between."""

import ctypes
import errno
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from monarch.hosts.limits import cpu_count
from monarch.runtime.memory import libc

_BYTES_PER_THREAD = 8 << 20
_MOST_THREADS = 4

_Vector = ctypes.c_size_t * 2


@functools.cache
def pid_space() -> str | None:
    """Equal in processes that mean the same process by a pid. None where there is no direct copy."""
    if sys.platform != "linux":
        return None
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def copy(pid: int, theirs: int, ours: int, size: int, is_write: bool) -> None:
    """Raises `PermissionError` where the system forbids it, as Yama's ptrace_scope=1 and some containers do."""
    threads = min(size // _BYTES_PER_THREAD, _MOST_THREADS)
    if threads < 2 or (threads := min(threads, cpu_count())) < 2:
        return _copy_part(pid, theirs, ours, size, is_write)
    step = -(-size // threads)
    with ThreadPoolExecutor(threads, "monarch-rdma") as pool:
        parts = [
            pool.submit(_copy_part, pid, theirs + at, ours + at, min(step, size - at), is_write)
            for at in range(0, size, step)
        ]
    for part in parts:
        part.result()


def _copy_part(pid: int, theirs: int, ours: int, size: int, is_write: bool) -> None:
    move = libc.process_vm_writev if is_write else libc.process_vm_readv
    move.restype = ctypes.c_ssize_t
    one, no_flags, done = ctypes.c_ulong(1), ctypes.c_ulong(0), 0
    while done < size:  # One call moves 2 GiB at most.
        count = move(pid, _Vector(ours + done, size - done), one, _Vector(theirs + done, size - done), one, no_flags)
        if count < 0:
            code = ctypes.get_errno()
            raise OSError(errno.EPERM if code == errno.ENOSYS else code, os.strerror(code))
        done += count
