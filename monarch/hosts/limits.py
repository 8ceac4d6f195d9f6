"""What this machine can hold."""

import itertools
import os
from pathlib import Path

from monarch.runtime.room import allow_many_descriptors, cgroup_setting, free_memory

MOST_PROCS = 512
MOST_HOSTS = 4096
_BYTES_PER_PROC = 20 << 20
_DESCRIPTORS_PER_PROC = 6


def check_room_for(count: int) -> None:
    """Refuse at once what would otherwise fail half-way, or take the machine down."""
    require_room(count, "This machine", *room())


def require_room(count: int, host: str, most: int, why: str) -> None:
    if count > most:
        raise ValueError(f"{host} can hold {most} processes, not {count}: {why}. Ask for fewer.")


def room() -> tuple[int, str]:
    """The most procs, and what limits that."""
    memory, descriptors = free_memory(), allow_many_descriptors()
    return min(
        (MOST_PROCS, "that is the limit for a host"),
        (memory // _BYTES_PER_PROC, f"it has {memory / 2**30:.1f} GiB of free memory"),
        ((descriptors - 64) // _DESCRIPTORS_PER_PROC, f"`ulimit -Hn` allows only {descriptors} open files"),
    )


def cpu_count() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_setting("cpu.max")
    return min(cores, max(1, quota[0] // quota[1])) if quota else cores


def gpu_count(visible: str | None) -> int:
    """The NVIDIA GPUs that `visible`, a value of CUDA_VISIBLE_DEVICES, leaves. It does not load the driver."""
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if visible is None or not present:
        return present
    return len(list(itertools.takewhile(lambda each: each.strip() not in ("", "-1"), visible.split(","))))
