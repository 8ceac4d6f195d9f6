"""Letting multiprocessing's new interpreters, such as a DataLoader's workers, use what cells and scripts define.

They would look for it in their own `__main__`, which is empty: a proc's has no file for them to import. So what a
child starts with is sent by value. A pool's tasks still name their function, and the child asks its parent for it.
"""

import contextlib
import functools
import io
import os
import pickle
import sys
import threading
import weakref
from collections import ChainMap
from collections.abc import Collection
from multiprocessing import forkserver, reduction
from multiprocessing.connection import Connection, Pipe
from multiprocessing.process import BaseProcess
from types import FunctionType, ModuleType
from typing import Any, BinaryIO, NoReturn

import cloudpickle

from monarch.runtime import definitions, frames
from monarch.runtime.serialize import Call

_plain_dump = reduction.dump

# A child's end must stay open here until the child has started.
_childrens_ends: weakref.WeakKeyDictionary[BaseProcess, Connection] = weakref.WeakKeyDictionary()
_preloaded: list[str] = []


def install() -> None:
    reduction.dump = _dump  # type: ignore[assignment]
    forkserver.set_forkserver_preload(_preloaded)  # It is filled later, and the user's own call replaces it.


def _libraries_in_use() -> list[str]:
    """multiprocessing's fork server imports a script, so that each child need not import its libraries again.

    The user's own modules are left out, as the server would keep them past an edit.
    """
    names = {"torch": None}
    for value in list(vars(sys.modules["__main__"]).values()):
        kind = type(value)
        if issubclass(kind, ModuleType):
            names[value.__name__] = None
        else:
            names[(value if issubclass(kind, type | FunctionType) else kind).__module__] = None
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    return [__name__, *(name for name, file in files.items() if file and frames.is_installed(file))]


def _dump(value: object, file: BinaryIO, protocol: int | None = None) -> None:
    if not isinstance(value, BaseProcess):
        _plain_dump(value, file, protocol)
        return
    _preloaded[:] = _libraries_in_use()
    ours, _childrens_ends[value] = Pipe()
    threading.Thread(target=_answer, args=(ours,), name="monarch-definitions", daemon=True).start()
    pickler = _Pickler(file, protocol)
    # In this order: the list is filled while the process is pickled.
    preparation = Call(_prepare_child, (_childrens_ends[value], dict(os.environ)))
    pickler.dump(Call(_arrive, (preparation, value, pickler.named)))


def _answer(child: Connection) -> None:
    with child, contextlib.suppress(EOFError, OSError):
        while True:
            child.send_bytes(_pickle_definition(*child.recv()))


def _pickle_definition(name: str, child_has: Collection[str]) -> bytes:
    """Nothing, unless the name is that of a function or class."""
    value = vars(sys.modules["__main__"]).get(name)
    if not isinstance(value, type | FunctionType | definitions.CACHED):
        return b""
    try:
        _Pickler(file := io.BytesIO(), None, child_has).dump(value)
    except Exception as error:  # User code: the child raises it.
        why = f"{name} cannot be sent to a process that is not forked, as it uses what cannot be pickled: {error}"
        # A pool whose worker cannot load a task waits for ever, so a function fails only when it is called.
        return pickle.dumps(Call(_refuse, (why,)) if isinstance(value, type) else functools.partial(_refuse, why))
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, protocol: int | None, child_has: Collection[str] = ()) -> None:
        self.named: list[Any] = []
        self._child_has = child_has
        # multiprocessing's and torch's reducers hand over pipes and shared memory.
        theirs: Any = reduction.ForkingPickler(file).dispatch_table
        self.dispatch_table = ChainMap(theirs, cloudpickle.Pickler.dispatch_table)
        super().__init__(file, protocol)

    def reducer_override(self, value: Any) -> Any:
        if type(value) in definitions.REDUCERS:
            return definitions.REDUCERS[type(value)](value)
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        reduced = definitions.take_apart(value, super().reducer_override)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if value.__module__ == "__main__" and "." not in value.__qualname__:
            self.named.append(value)
        return definitions.reduce(value, definitions.without_globals(value, reduced, self._child_has), ())


def _refuse(why: str, /, *_: object, **__: object) -> NoReturn:
    raise pickle.PicklingError(why)


def _prepare_child(parent: Connection, variables: dict[str, str]) -> None:
    """Functions from cells share the child's `__main__`, so that a task sees the globals that an initializer set."""
    install()
    os.environ.clear()  # A fork server has those of the cell that started it.
    os.environ.update(variables)
    if not hasattr(sys.modules["__main__"], "__file__"):  # It holds multiprocessing's own names, such as `main`.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    names, pid, lock = vars(sys.modules["__main__"]), os.getpid(), threading.RLock()
    asked: set[str] = set()

    def take_missing(offered: dict[str, Any]) -> None:
        names.update(offered | names)

    def ask_parent(name: str) -> Any:
        with lock:
            if not name.startswith("__") and name not in asked and os.getpid() == pid:
                parent.send((name, frozenset(names)))
                if pickled := parent.recv_bytes():
                    asked.add(name)
                    previous = definitions.arrival.set(arrival)
                    try:
                        return names.setdefault(name, pickle.loads(pickled))
                    finally:
                        definitions.arrival.reset(previous)
                        asked.discard(name)
        raise AttributeError(f"No cell has defined a function or class {name!r}.")

    names["__getattr__"] = ask_parent
    definitions.arrival.set(arrival := definitions.Arrival(namespace=names, offer_globals=take_missing))


def _arrive(_: None, process: BaseProcess, named: list[Any]) -> BaseProcess:
    """Under their names, so that the child can send their instances back even if a later cell defines others."""
    for definition in named:
        vars(sys.modules["__main__"]).setdefault(definition.__name__, definition)
    definitions.arrival.set(definitions.Arrival())
    return process
