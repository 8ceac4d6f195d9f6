"""A process group of the engine's own. torch does not list it, so it leaves the user's groups alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from monarch.collectives import c10d_hooks, store
from monarch.collectives.activity import Activity
from monarch.collectives.c10d_hooks import PATIENCE, GroupSpec
from monarch.collectives.group import CONNECT_TIMEOUT, GlooGroup, Group
from monarch.collectives.ledger import Ledger
from monarch.collectives.network import network
from monarch.collectives.work import is_caused_by_others
from monarch.runtime import future as futures

_CHECK_SECONDS = 0.05

serve_store = store.serve


class Place(NamedTuple):
    """Where the members of a group connect."""

    address: str
    port: int
    name: str
    backend: str


def choose_place(own_store: dist.TCPStore, meeting: object, gpus: Sequence[object]) -> Place:
    """NCCL needs a GPU for each member."""
    has_nccl = all(gpus) and len(set(gpus)) == len(gpus) and dist.is_nccl_available()
    return Place(own_store.host, own_store.port, f"tensor engine {meeting}", "nccl" if has_nccl else "gloo")


class Connection:
    def __init__(self, members: tuple[int, ...], rank: int, place: Place) -> None:
        self.members, self._rank, self._place = members, rank, place
        self.is_nccl = place.backend == "nccl"
        # Each thread has a current GPU of its own, and another thread connects.
        self._gpu = torch.device("cuda", torch.cuda.current_device()) if self.is_nccl else None
        self._activity = Activity()
        self._group: Group | None = None

    @property
    def handle(self) -> Any:
        assert self._group
        return self._group.handle

    @property
    def is_released(self) -> bool:
        return self._activity.waits.release_reason is not None

    @property
    def is_broken(self) -> bool:
        return self._group is None or self.is_released

    def connect(self) -> None:
        """On a spare thread, which is left behind if a member dies meanwhile."""
        if self._group is None:
            made = futures.in_thread(self._create, "monarch-connect")
            while not futures.is_done_within(made, _CHECK_SECONDS):
                self._activity.waits.check("connecting")
            self._group = made.get()
        self._activity.waits.check("connecting")

    def synchronize(self) -> None:
        """An operation of NCCL's that is aborted leaves garbage without raising, so the rank waits to find out."""
        if self.is_nccl:
            torch.cuda.current_stream().synchronize()
            self._activity.waits.check("the collective")

    def ledger(self) -> Ledger:
        if self._group is None:
            return Ledger()
        # In this order, so that the counts include whatever was issued before the wait.
        awaited = tuple(self._activity.waits.by_thread.copy().values())
        counts = self._activity.counts | self._group.counts()
        return Ledger(counts, unfinished=tuple(self._group.unfinished()), awaited=awaited)

    def was_let_down(self, error: BaseException) -> bool:
        return self.is_released or is_caused_by_others(error)

    def release(self, reason: str) -> None:
        """From any thread, without blocking: make every operation on the group raise."""
        if not self.is_released:
            self._activity.waits.release(reason)
            if self._group and self.is_nccl:
                futures.in_thread(self._abort, "monarch-abort")

    def close(self) -> None:
        if self._group:
            c10d_hooks.forget_unlisted(self.handle)
        if self.is_released or self.is_nccl:  # NCCL's shutdown would wait for members that have aborted or died.
            self._abort()
        elif self._group:
            self.handle.shutdown()
            if isinstance(self.handle, GlooGroup):
                del self.handle.tracked  # They refer to each other, and hold threads.

    def _abort(self) -> None:
        if self._group:
            c10d_hooks.close_backends(self._group.open_backends())

    def _create(self) -> Group:
        address, port, name, backend = self._place
        keys = dist.PrefixStore(name, store.connect(address, port))
        spec = GroupSpec(name, self.members, backend, PATIENCE, is_default=False)
        kind = dist.ProcessGroup if self.is_nccl else GlooGroup
        handle = kind(keys, self.members.index(self._rank), len(self.members))
        c10d_hooks.connect_unlisted(handle, spec, keys, network().interface, CONNECT_TIMEOUT, self._gpu)
        return Group(spec, self._rank, handle, self._activity)
