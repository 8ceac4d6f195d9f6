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
_NUMBER_BITS, _SIZE_BITS = 20, 34
_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}

# The collectives in which every rank passes the same amount, and which argument that is.
_MEASURED = {"all_reduce": 0, "broadcast": 0, "reduce": 0, "all_gather": 1, "reduce_scatter": 0}
_NAMES = ["", *_MEASURED]


class CollectiveMismatch(RuntimeError):
    """Two ranks have reached the same position with different collectives or tensors."""


class Board:
    def __init__(self, path: str, members: tuple[int, ...], rank: int) -> None:
        self._path, self._members, self._column = path, members, members.index(rank)
        size = 8 * _ROWS * len(members)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(size)
            self._cells = memoryview(mmap.mmap(file.fileno(), size)).cast("Q")

    def unlink(self) -> None:
        """Once every member has opened it."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)

    def post(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        if name not in _MEASURED or len(arguments) <= _MEASURED[name]:
            return
        given = arguments[_MEASURED[name]]
        tensors = [given] if isinstance(given, torch.Tensor) else given
        if not tensors or (name == "reduce_scatter" and tensors is given):  # Those parts may be uneven.
            return
        kind = _NAMES.index(name) << 7 | _DTYPE_CODES.get(tensors[0].dtype, 0)
        position = number % (1 << _NUMBER_BITS)
        entry = (kind << _SIZE_BITS | sum(map(torch.numel, tensors)) % (1 << _SIZE_BITS)) << _NUMBER_BITS | position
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


def _describe(entry: int) -> str:
    kind, size = divmod(entry >> _NUMBER_BITS, 1 << _SIZE_BITS)
    return f"{_NAMES[kind >> 7]} on {size:,} x {_DTYPES[kind & 127]}"
