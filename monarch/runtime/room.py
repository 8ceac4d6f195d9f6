"""How much memory and how many descriptors are left, so that work can be refused before the system ends it."""

import resource
from pathlib import Path

import psutil

CHECKED_FROM = 128 << 20
"""From this size, looking takes under a hundredth of the time that copying does."""


def free_memory() -> int:
    available: int = psutil.virtual_memory().available
    limit = cgroup_setting("memory.max")
    return min(available, limit[0]) if limit else available


def require_for_message(size: int, copies: int) -> None:
    if size * copies > (free := free_memory()) and size * copies > free + psutil.swap_memory().free:
        raise MemoryError(
            f"a message of {size / 2**30:.2f} GiB needs {size * copies / 2**30:.2f} GiB of memory on this host, which "
            f"has {free / 2**30:.2f} GiB free. Send it in parts, or have each process load its own."
        )


def cgroup_setting(name: str) -> list[int] | None:
    setting = Path("/sys/fs/cgroup", name)
    words = setting.read_text().split() if setting.exists() else []
    return [int(word) for word in words] if words and words[0] != "max" else None


def allow_many_descriptors() -> int:
    """Raise the soft limit on open files, which is often 1,024: a route takes two. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)
