"""A fork server's imports: done so that its procs go on sharing their memory."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from monarch.hosts import finalize, shortcuts
from monarch.runtime.imports import when_imported
from monarch.runtime.memory import HUGE_PAGE, libc

_POOL = 16384  # CPython takes small objects from pools of this size.
_MOST_FILLING = 1 << 20
_MADV_COLLAPSE = 25


def preload(modules: Sequence[str], agent_folder: str) -> None:
    # Beside the agent's folder, where only the user can write. One for each Python, environment and kind of server.
    cache = Path(agent_folder).with_name(f"methods-{zlib.crc32(ascii((sys.version, sys.prefix, modules)).encode()):x}")
    draft = Path(agent_folder, f"methods-{os.getpid()}")
    # A collection would touch, and so unshare, every page that holds the imported objects.
    gc.disable()
    with shortcuts.compiling_methods_once(cache, draft), shortcuts.resolving_folders_once(), merging_pages():
        for module in modules:
            importlib.import_module(module)
    finalize.disown_finalizers()
    sys.path_importer_cache.clear()  # Its listings of folders would go stale, and refreshing them unshares 2 MB.
    finalize.forget_lookups()
    gc.freeze()
    gc.collect()  # With everything frozen, it only empties the lists of free objects.
    fill_holes()


@contextlib.contextmanager
def merging_pages() -> Iterator[None]:
    """Into huge ones, where Linux can. A fork copies an entry for each page, and so becomes quicker.

    It takes a while, so it runs beside the imports, once torch's native libraries have filled their memory.
    """
    merging = threading.Thread(target=_merge_pages, name="monarch-pages")
    is_wanted = sys.platform == "linux"
    when_imported("torch._C", lambda _: merging.start() if is_wanted else None)
    yield
    is_wanted = False  # A proc may yet import torch by itself.
    if merging.ident:
        merging.join()


def _merge_pages() -> None:
    for area in psutil.Process().memory_maps(grouped=False):
        if area.anonymous > max(2 * HUGE_PAGE, 0.9 * area.size):  # Its holes get filled too.
            start = int(area.addr.partition("-")[0], 16)
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(area.size), _MADV_COLLAPSE)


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
