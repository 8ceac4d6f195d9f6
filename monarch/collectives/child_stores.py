"""The store at `MASTER_PORT`, where the children of ranks meet, as in `!python train.py`.

torch uses the same keys for every run, so a store serves only one. Stores are numbered, and 0 is the mesh's own.
A rank moves to the next when its child has used one, and every cell begins at the highest that any rank has reached.
Counting launches would not do, since a rank may run commands that the others do not.
"""

import contextlib
import functools
import multiprocessing.process
import os
import resource
import subprocess
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from monarch.collectives.store import Stores
from monarch.runtime import future as futures
from monarch.runtime.errors import SupervisionError

# The store's host may be lost, and the other ranks must still be able to run commands.
_ANSWER_SECONDS = 5
_DEFAULT_GROUP = "default_pg/0//"

_in_cell: ChildStores | None = None


class ChildStores:
    def __init__(self, rank: int, stores: Stores, store_at: tuple[str, int]) -> None:
        self._gloo_key = f"{_DEFAULT_GROUP}cpu//0/{rank}"
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._has_launched, self._reaped = False, _reaped()
        self.start_at(stores, store_at)
        _watch_launches()

    def start_at(self, stores: Stores, store_at: tuple[str, int]) -> None:
        self._stores, (self._address, self._port) = stores, store_at
        self._number, self._is_lost = 0, False
        self._client: dist.TCPStore | None = None
        os.environ.update(MASTER_ADDR=self._address, MASTER_PORT=str(self._port))

    def begin_cell(self, number: int | None) -> None:
        global _in_cell
        _in_cell = self
        if number is None:
            self._is_lost = True
        elif number > self._number:
            self._move(number)

    def end_cell(self, was_stopped: bool) -> int:
        """Returns the number of the store that the next cell needs."""
        global _in_cell
        _in_cell = None
        reaped = _reaped()
        had_child, self._has_launched, self._reaped = self._has_launched or reaped != self._reaped, False, reaped
        # Stop may have left a child alive that has yet to come.
        is_spent = had_child and (was_stopped or any(key.startswith(_DEFAULT_GROUP) for key in self._keys()))
        return self._number + is_spent

    def before_launch(self) -> None:
        """The keys of other ranks may be of the run that this child is to join. Only the rank's own is surely old."""
        with self._lock:
            self._has_launched = True
            if self._gloo_key in self._keys():
                self._move(self._number + 1)

    def _keys(self) -> list[str]:
        if self._is_lost:
            return []
        try:
            if self._client is None:
                self._client = dist.TCPStore(self._address, self._port, timeout=timedelta(seconds=_ANSWER_SECONDS))
            return self._client.list_keys()
        except dist.DistError:
            self._is_lost = True
            return []

    def _move(self, number: int) -> None:
        with self._lock, contextlib.suppress(SupervisionError):
            if futures.is_done_within(answer := self._stores.port_of.call_one(number), _ANSWER_SECONDS):
                port = answer.get()
                if os.environ.get("MASTER_PORT") == str(self._port):  # Unless the user has set another.
                    os.environ["MASTER_PORT"] = str(port)
                self._number, self._port, self._client, self._is_lost = number, port, None, False


def _reaped() -> int:
    """It grows whenever a child has ended, however that was started."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


@functools.cache
def _watch_launches() -> None:
    def watched(launch: Callable[..., Any]) -> Any:
        @functools.wraps(launch)
        def launch_at_fresh_store(*args: Any, **kwargs: Any) -> Any:
            if (stores := _in_cell) and stores.pid == os.getpid():
                stores.before_launch()
            return launch(*args, **kwargs)

        return launch_at_fresh_store

    for owner, name in ((subprocess.Popen, "__init__"), (multiprocessing.process.BaseProcess, "start"), (os, "system")):
        setattr(owner, name, watched(getattr(owner, name)))
    os.system.__module__ = "os"  # Where pickle finds it, as for `pool.map(os.system, commands)`.
