"""A fork server's imports: done so that its procs go on sharing their memory."""

import ctypes
import gc
import importlib
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from monarch.hosts import finalize, shortcuts
from monarch.runtime.memory import libc

_POOL = 16384  # CPython takes small objects from pools of this size.
_MOST_FILLING = 1 << 20


def preload(modules: Sequence[str], agent_folder: str) -> None:
    # Beside the agent's folder, where only the user can write. One for each Python, environment and kind of server.
    cache = Path(agent_folder).with_name(f"methods-{zlib.crc32(ascii((sys.version, sys.prefix, modules)).encode()):x}")
    draft = Path(agent_folder, f"methods-{os.getpid()}")
    # A collection would touch, and so unshare, every page that holds the imported objects.
    gc.disable()
    with shortcuts.compiling_methods_once(cache, draft), shortcuts.resolving_folders_once():
        for module in modules:
            importlib.import_module(module)
    finalize.disown_finalizers()
    sys.path_importer_cache.clear()  # Its listings of folders would go stale, and refreshing them unshares 2 MB.
    finalize.forget_lookups()
    gc.freeze()
    gc.collect()  # With everything frozen, it only empties the lists of free objects.
    fill_holes()


def fill_holes() -> None:
    """Take the small free blocks among the imported objects for good. A proc would unshare a page to use each."""
    allocator = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
    for allocate, sizes in (
        (allocator(("malloc", libc)), range(1032, 8, -16)),
        (allocator(("PyObject_Malloc", ctypes.pythonapi)), range(16, 528, 16)),
    ):
        for size in sizes:
            if not _reach_free_pool(allocate, size):  # An allocator of another kind, on which this would be wasted.
                break


def _reach_free_pool(allocate: Callable[[int], int], size: int) -> bool:
    previous = in_a_row = 0
    for _ in range(_MOST_FILLING // size):
        address = allocate(size)
        # Not only the next block: this loop's own integers come between.
        in_a_row = in_a_row + size if abs(address - previous) <= 8 * size else 0
        if in_a_row >= _POOL:
            return True
        previous = address
    return False
