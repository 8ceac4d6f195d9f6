"""How much memory is left, so that a message can be refused before the system ends a process for it."""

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
