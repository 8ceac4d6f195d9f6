"""Catching collectives whose tensors differ between ranks, before gloo does so by aborting the process.

The members of a group share a small table. Each posts what it is about to issue, and then reads what the others
have posted for the same position. Nobody waits: of two ranks that disagree, the later one sees it and holds back.
"""

import contextlib
import mmap
import os
from typing import Any

import torch

_ROWS = 256
_NUMBER_BITS, _SIZE_BITS = 20, 33  # An entry's other 11 bits are for the collective and the dtype.
_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}

# The collectives in which every rank passes the same amount, and which argument that is.
_MEASURED = {
    **dict.fromkeys(["all_reduce", "broadcast", "reduce", "reduce_scatter", "scatter"], 0),
    **dict.fromkeys(["all_gather", "gather", "all_to_all"], 1),
}
_NAMES = ["", *_MEASURED, "barrier"]


class CollectiveMismatch(RuntimeError):
    """Two ranks have reached the same position with different collectives or tensors."""


class Board:
    def __init__(self, path: str, members: tuple[int, ...], rank: int) -> None:
        self._path, self._members, self._column = path, members, members.index(rank)
        self._cells = memoryview(_map(path, 8 * _ROWS * len(members))).cast("Q")

    def unlink(self) -> None:
        """Once every member has opened it."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)

    def post(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        if (measures := _measure(name, arguments)) is None:
            return
        kind, position = _NAMES.index(name) << 7 | measures[0], number % (1 << _NUMBER_BITS)
        entry = (kind << _SIZE_BITS | measures[1] % (1 << _SIZE_BITS)) << _NUMBER_BITS | position
        row = self._row(number)
        row[self._column] = entry
        for member, theirs in zip(self._members, row, strict=True):
            if theirs and theirs != entry and theirs % (1 << _NUMBER_BITS) == position:
                raise CollectiveMismatch(
                    f"The ranks are out of step: this one called {_describe(entry)}, where rank {member} called "
                    f"{_describe(theirs)}. Every rank must issue the same collectives in the same order."
                )

    def retract(self, number: int) -> None:
        self._row(number)[self._column] = 0

    def _row(self, number: int) -> memoryview:
        start = number % _ROWS * len(self._members)
        return self._cells[start : start + len(self._members)]


def _map(path: str, size: int) -> mmap.mmap:
    """On a full disk, the rank has a table to itself. Touching a page that the disk has no room for would end it."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError:
        return mmap.mmap(-1, size)


def _measure(name: str, arguments: tuple[Any, ...]) -> tuple[int, int] | None:
    """The code of the dtype, and the size. None unless every rank must have the same."""
    if name == "barrier":
        return 0, 0
    if name not in _MEASURED or len(arguments) <= _MEASURED[name]:
        return None
    given = arguments[_MEASURED[name]]
    tensors = [given] if isinstance(given, torch.Tensor) else given
    if not tensors or _may_be_uneven(name, arguments):
        return None
    return _DTYPE_CODES.get(tensors[0].dtype, 0), sum(map(torch.numel, tensors))


def _may_be_uneven(name: str, arguments: tuple[Any, ...]) -> bool:
    """These two can take a list of parts, and all_to_all can take the sizes of its parts."""
    if name not in ("reduce_scatter", "all_to_all"):
        return False
    return not isinstance(arguments[0], torch.Tensor) or (name == "all_to_all" and arguments[2:4] != ([], []))


def _describe(entry: int) -> str:
    kind, size = divmod(entry >> _NUMBER_BITS, 1 << _SIZE_BITS)
    name = _NAMES[kind >> 7]
    return f"{name} on {size:,} x {_DTYPES[kind & 127]}" if name in _MEASURED else name
