"""torch asks DNS for the name of each connection to a store, only for its logs. A lost query holds it up for 5 s.

Name servers drop some when dozens of ranks ask at once. torch has no switch, but asks no more once a query has failed.
"""

import contextlib
import ctypes
import os
import threading

import torch.distributed as dist

from monarch.collectives import store
from monarch.hosts.interfaces import LOOPBACK
from monarch.runtime.memory import libc


class _Resolver(ctypes.Structure):
    """The beginning of glibc's `res_state`, of which each thread has its own."""

    _fields_ = (("seconds", ctypes.c_int), ("tries", ctypes.c_int))


def give_up() -> None:
    """In a fork server, for all its procs. It hides the whole process's stderr meanwhile, from torch's warning."""
    if not hasattr(libc, "__res_init"):
        return
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    failing = threading.Thread(target=_connect_without_dns)
    failing.start()
    failing.join()
    os.dup2(stderr, 2)
    os.close(stderr)


def _connect_without_dns() -> None:
    libc["__res_init"]()
    ctypes.CFUNCTYPE(ctypes.POINTER(_Resolver))(("__res_state", libc))().contents.tries = 0
    with contextlib.suppress(OSError, dist.DistError):  # The mesh's own store will fail too, and say why.
        store.serve(LOOPBACK)
