"""Letting multiprocessing's new interpreters, such as a DataLoader's workers, use what cells and scripts define.

They would look for it in their own `__main__`, which is empty: a proc's has no file for them to import.
"""

import sys
from collections import ChainMap
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any, BinaryIO

import cloudpickle

_plain_dump = reduction.dump


def install() -> None:
    reduction.dump = _dump  # type: ignore[assignment]


def _dump(value: object, file: BinaryIO, protocol: int | None = None) -> None:
    if isinstance(value, BaseProcess):
        pickler = _Pickler(file, protocol)
        pickler.dump(_Arrival(value, pickler.definitions))
    else:
        _plain_dump(value, file, protocol)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, protocol: int | None) -> None:
        self.definitions: list[Any] = []
        # multiprocessing's and torch's reducers hand over pipes and shared memory.
        theirs: Any = reduction.ForkingPickler(file).dispatch_table
        self.dispatch_table = ChainMap(theirs, cloudpickle.Pickler.dispatch_table)
        super().__init__(file, protocol)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.definitions.append(value)
        return super().reducer_override(value)


class _Arrival:
    """The list is filled while the process is pickled, and is pickled after it."""

    def __init__(self, process: BaseProcess, definitions: list[Any]) -> None:
        self._arguments = process, definitions

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(process: BaseProcess, definitions: list[Any]) -> BaseProcess:
    """Under their names, so that the child can send their instances back."""
    vars(sys.modules["__main__"]).update({each.__name__: each for each in definitions if "." not in each.__qualname__})
    return process
