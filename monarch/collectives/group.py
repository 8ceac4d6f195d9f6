"""One process group that is counted, and that keeps its identity when its connections are replaced."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch.collectives import c10d_hooks, gloo_loops
from monarch.collectives.activity import Activity
from monarch.collectives.board import Board, CollectiveMismatch
from monarch.collectives.c10d_hooks import GroupSpec
from monarch.collectives.ledger import ANY_SOURCE, Key, Op
from monarch.collectives.work import Work

CONNECT_TIMEOUT = timedelta(minutes=2)

# Methods of ProcessGroup, with the names that users know them by.
_METHODS = {
    "all_reduce": ["allreduce", "allreduce_coalesced"],
    "all_gather": [
        "allgather",
        "allgather_coalesced",
        "_allgather_base",
        "all_gather_single",
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
    ],
    "reduce_scatter": [
        "reduce_scatter",
        "_reduce_scatter_base",
        "reduce_scatter_single",
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ],
    "all_to_all": ["alltoall", "alltoall_base", "all_to_all_single"],
    "gather": ["gather", "gather_single", "gather_into_tensor"],
    **{name: [name] for name in ("broadcast", "reduce", "scatter", "barrier")},
}
_COLLECTIVES = {
    each: name for name, methods in _METHODS.items() for each in methods if hasattr(dist.ProcessGroup, each)
}
_POINT_TO_POINT = ("send", "recv", "recv_anysource")
_UNTRACKED = {
    method: getattr(dist.ProcessGroup, method) for method in (*_COLLECTIVES, *_POINT_TO_POINT, "monitored_barrier")
}

# Dropping a backend that has a stuck operation blocks, so those that were closed are kept for good.
_closed_backends: list[object] = []


class Group:
    _inner: Any
    _works: dict[int, Work]
    _frozen: int | None
    _is_closed: bool

    def __init__(
        self,
        spec: GroupSpec,
        rank: int,
        handle: dist.ProcessGroup,
        activity: Activity,
        board: Board | None = None,
    ) -> None:
        """`board` lasts as long as the connections."""
        self.spec, self.handle = spec, handle
        self.key = Key("collective", spec.name, spec.members)
        self.has_nccl = "nccl" in c10d_hooks.devices_of(spec.backend).values()
        self.stale_reason: str | None = None
        self._rank, self._activity = rank, activity
        self._lock = threading.RLock()
        self._swaps = 0
        self._use(c10d_hooks.backends_of(handle), board)
        if isinstance(handle, GlooGroup):
            handle.tracked = self

    @property
    def can_abandon_waits(self) -> bool:
        return isinstance(self.handle, GlooGroup)

    @property
    def can_reconnect(self) -> bool:
        return self.can_abandon_waits or self._has_swaps_left()

    @property
    def has_failed(self) -> bool:
        return not self.can_abandon_waits and any(map(c10d_hooks.has_failed, self._distinct))

    def issued(self) -> int:
        """How many collectives have been issued. Of a group with gloo and NCCL, those of NCCL."""
        with self._lock:
            return self._reported(self.key)

    def counts(self) -> dict[Key, int]:
        with self._lock:
            counts = {key: self._reported(key) for key in (self._cpu_key, self.key)}
        return {key: count for key, count in counts.items() if count}

    def unfinished(self) -> list[Op]:
        with self._lock:
            self._works = {number: work for number, work in self._works.items() if not work.is_completed()}
            return [work.op for work in self._works.values()]

    def collective(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work:
        name = _COLLECTIVES[method]
        self._admit(self.key, name)
        with self._lock:
            inner = self._post_and_issue(self.key, method, args, kwargs)
            op = Op(self.key, self._issued_on(self.key), name)
            work = self._works[op.number] = Work(self._activity.waits, op, inner, self._forget)
            if not op.number % 256:
                self.unfinished()
        return work

    def point_to_point(self, method: str, tensors: Any, *peer_and_tag: int) -> dist.Work:
        key = self._key_between(method, *peer_and_tag)
        self._admit(key, key.kind)
        with self._lock:
            before = self._issued_on(self._cpu_key)
            inner = _UNTRACKED[method](self._inner, tensors, *peer_and_tag)
            self._rewind(self._cpu_key, before)
            op = self._activity.count(key, key.kind)
        on_done = _once(self._attribute_source) if key.source == ANY_SOURCE else _ignore
        return Work(self._activity.waits, op, inner, on_done)

    # NCCL can block in the call that issues an operation, so these two hold no lock that a probe needs meanwhile.
    # Within a batch they refuse nothing, which would leave it open.

    def nccl_collective(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self._cpu_key if self._cpu_key.tag and _is_for_cpu(*args, *kwargs.values()) else self.key
        is_in_batch, before = c10d_hooks.is_in_batch(self.handle), self._issued_on(key)
        if not is_in_batch:
            self._admit(key, _COLLECTIVES[method])
        try:
            if is_in_batch or method == "allgather":  # NCCL takes parts of unequal sizes.
                return _UNTRACKED[method](self.handle, *args, **kwargs)
            return self._post_and_issue(key, method, args, kwargs)
        except Exception:
            self._rewind(key, before)  # If one that was refused counted, the other members would wait for ever.
            raise

    def nccl_point_to_point(self, method: str, tensors: Any, *peer_and_tag: int) -> Any:
        if not all(tensor.is_cuda for tensor in tensors):  # It is for the group's gloo backend.
            return self.point_to_point(method, tensors, *peer_and_tag)
        key = self._key_between(method, *peer_and_tag[:-1], 0)  # NCCL ignores tags.
        if not c10d_hooks.is_in_batch(self.handle):
            self._admit(key, key.kind)
        self._activity.count(key, key.kind)

        def retract() -> None:
            self._activity.counts[key] -= 1  # Or the peer would seem to be served, and never be released.

        try:
            work = _UNTRACKED[method](self.handle, tensors, *peer_and_tag)
        except Exception:
            retract()
            raise
        c10d_hooks.if_batch_fails(self.handle, retract)
        return work

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        """It blocks, and is made of gloo's sends and receives, unevenly across ranks."""
        key = self.key._replace(kind="monitored_barrier")
        self._admit(key, key.kind)
        waits, inner, timeout = self._activity.waits, self._inner, args[0] if args else kwargs.get("timeout")
        backends = self._backends
        self._frozen = frozen = self._reported(self._cpu_key)
        op = self._activity.count(key, key.kind)

        def run() -> None:
            try:
                with gloo_loops.awake_at(timeout if inner.rank() == 0 else None):  # The others ignore it.
                    _UNTRACKED["monitored_barrier"](inner, *args, **kwargs)
            finally:
                with self._lock:
                    if backends is self._backends:
                        self._rewind(self._cpu_key, frozen)
                        self._frozen = None

        waits.finish_helper(op, waits.in_helper(run))

    def settle(self) -> None:
        """Let operations that every member has issued finish."""
        dist.barrier(self.handle)
        if self._cpu_key.tag:  # That one was NCCL's.
            options = dist.BarrierOptions()
            options.device = torch.device("cpu")
            self.handle.barrier(options).wait()

    def open_backends(self) -> list[Any]:
        """The backends to close. Each is returned once."""
        if self._is_closed:
            return []
        self._is_closed = True
        _closed_backends.append((self._inner, self._distinct))
        return self._distinct

    def connect_again(self, store: dist.Store) -> dict[str, Any]:
        """New backends, for `switch_to`. It blocks until every member has come, and changes nothing."""
        backends = c10d_hooks.connect_like(self._backends, self.spec, self._rank, store, CONNECT_TIMEOUT)
        c10d_hooks.warm_up(backends)
        return backends

    def switch_to(self, backends: dict[str, Any], board: Board) -> None:
        c10d_hooks.set_timeout(backends, self.spec.timeout)
        # Past the last swap, the few operations that bypass a GlooGroup find a closed backend, and raise.
        if self._has_swaps_left():
            self._swaps = c10d_hooks.swap_backends(self.handle, backends, self._swaps)
        self._use(backends, board)

    def _post_and_issue(self, key: Key, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Two backends take alternate rows of the board.
        board, number = self._board, (self._issued_on(key) + 1) * len(self._distinct) + key.tag
        try:
            if board and (method != "barrier" or self.has_nccl):  # With gloo, the ledgers show a misplaced one.
                board.post(number, _COLLECTIVES[method], args)
            return _UNTRACKED[method](self._inner, *args, **kwargs)
        except Exception as error:
            if isinstance(error, CollectiveMismatch):
                self._activity.waits.note_failure(key.group)
            if board:
                board.retract(number)
            raise

    def _key_between(self, method: str, *peer_and_tag: int) -> Key:
        *peers, tag = peer_and_tag
        peer = self.spec.members[peers[0]] if peers else ANY_SOURCE
        if method == "send":
            return Key("send", self.spec.name, self.spec.members, self._rank, peer, tag)
        return Key("recv", self.spec.name, self.spec.members, peer, self._rank, tag)

    def _has_swaps_left(self) -> bool:
        return self._swaps + len(self._distinct) <= c10d_hooks.MOST_SWAPS

    def _use(self, backends: dict[str, Any], board: Board | None) -> None:
        with self._lock:
            self._backends, self._board = backends, board
            self._distinct = list({id(backend): backend for backend in backends.values()}.values())
            # gloo and NCCL each keep their own order, as when a thread saves a checkpoint while the GPU trains.
            self._cpu_key = self.key._replace(tag=1) if len(self._distinct) > 1 else self.key
            by_key = {self._cpu_key if device == "cpu" else self.key: backend for device, backend in backends.items()}
            self._counted = by_key if c10d_hooks.has(*c10d_hooks.COUNTING) else {}
            self._inner = self.handle
            if self.can_abandon_waits:
                self._inner = c10d_hooks.plain_group(backends, self.handle)
                c10d_hooks.move_hooks(self.handle, self._inner, self.spec.members)
            self._works = {}
            self._frozen = None
            self._not_collectives = {key: c10d_hooks.operations_issued(each) for key, each in self._counted.items()}
            self._is_closed = False

    def _reported(self, key: Key) -> int:
        return self._frozen if self._frozen is not None and key == self._cpu_key else self._issued_on(key)

    def _issued_on(self, key: Key) -> int:
        """The backends count, as some callers in C++ bypass Python."""
        backend = self._counted.get(key)
        return c10d_hooks.operations_issued(backend) - self._not_collectives[key] if backend else 0

    def _rewind(self, key: Key, count: int) -> None:
        """What the backend has counted beyond `count` was no collective."""
        if key in self._counted:
            self._not_collectives[key] += self._issued_on(key) - count

    def _admit(self, key: Key, name: str) -> None:
        if self.stale_reason:
            raise RuntimeError(self.stale_reason)
        self._activity.admit(key, name)

    def _forget(self, work: Work) -> None:
        self._works.pop(work.op.number, None)

    def _attribute_source(self, work: Work) -> None:
        """A receive from any source has completed, and is now known to be from one."""
        key, counts = work.op.key, self._activity.counts
        with self._lock:
            if counts.get(key):
                counts[key] -= 1
                self._activity.count(key._replace(source=self.spec.members[work.source_rank()]), "recv")


def _is_for_cpu(*arguments: Any) -> bool:
    """The first tensor says so, or a barrier's options."""
    for each in arguments:
        while isinstance(each, list) and each:
            each = each[0]
        if device := getattr(each, "device", None):
            return bool(device.type == "cpu")
    return False


def _ignore(_: Work) -> None:
    pass


def _once(function: Callable[[Work], None]) -> Callable[[Work], None]:
    remaining = [function]
    return lambda work: remaining.pop()(work) if remaining else None


class GlooGroup(dist.ProcessGroup):
    """What users hold as a gloo group. It passes each operation to the `Group` that tracks it."""

    tracked: Group

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        # A subclass cannot use the constructor that takes the store.
        super().__init__(rank, size)
        self._store = store

    def get_group_store(self) -> dist.Store:
        return self._store

    @torch.compiler.disable
    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self.tracked.monitored_barrier(*args, **kwargs)

    def set_timeout(self, timeout: timedelta) -> None:
        self.tracked.spec = self.tracked.spec._replace(timeout=timeout)
        super().set_timeout(timeout)


def _define_operations() -> None:
    """Under torch.compile, C++ calls these, and dynamo would try to trace them."""

    def collective(method: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: self.tracked.collective(method, args, kwargs)

    def point_to_point(method: str) -> Callable[..., Any]:
        return lambda self, *args: self.tracked.point_to_point(method, *args)

    for method in (*_COLLECTIVES, *_POINT_TO_POINT):
        define = collective if method in _COLLECTIVES else point_to_point
        setattr(GlooGroup, method, torch.compiler.disable(define(method)))


_define_operations()


def track_nccl_groups(find: Callable[[dist.ProcessGroup], Group | None]) -> None:
    """Those of NCCL are plain ProcessGroups: a subclass could not see their waits, and would slow callers in C++."""

    def tracked(method: str) -> Callable[..., Any]:
        def issue(handle: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if (group := find(handle)) is None:
                return _UNTRACKED[method](handle, *args, **kwargs)
            if method in _COLLECTIVES:
                return group.nccl_collective(method, args, kwargs)
            if method in _POINT_TO_POINT:
                return group.nccl_point_to_point(method, *args)
            return group.monitored_barrier(*args, **kwargs)

        return issue

    for method in _UNTRACKED:
        setattr(dist.ProcessGroup, method, torch.compiler.disable(tracked(method)))
