"""Raw memory: views of it, and buffers that are quick to fill."""

import ctypes
import mmap
import os

HUGE_PAGE = 2 << 20

libc = ctypes.CDLL(None, use_errno=True)

_view_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_CLOSE_ON_EXEC = 1


def view_at(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    view: memoryview = _view_at(address, size, _WRITABLE) if size else memoryview(bytearray())
    return view


def prefer_huge_pages(address: int, size: int) -> None:
    """Page faults cost more than copying does, and a huge page takes one fault in place of 512."""
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        slack = address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(address - slack), ctypes.c_size_t(size + slack), mmap.MADV_HUGEPAGE)


def allocate(size: int) -> memoryview:
    if size < HUGE_PAGE:
        return memoryview(bytearray(size))
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # A bytearray would touch every page to zero it.
    prefer_huge_pages(ctypes.addressof(ctypes.c_char.from_buffer(pages)), size)
    return memoryview(pages)


def anonymous_file(name: str) -> int:
    """Its descriptor. conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
