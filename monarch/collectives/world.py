"""All the process groups of one rank: creating them, reporting on them, releasing and reconnecting them."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from monarch.collectives import c10d_hooks
from monarch.collectives.activity import Activity
from monarch.collectives.backlog import Backlog
from monarch.collectives.board import Board
from monarch.collectives.c10d_hooks import PATIENCE, GroupSpec
from monarch.collectives.group import CONNECT_TIMEOUT, GlooGroup, Group, track_nccl_groups
from monarch.collectives.ledger import Key, Ledger, Op
from monarch.collectives.meeting import meet
from monarch.collectives.splitting import connect_groups_apart
from monarch.collectives.work import CollectiveAbandoned
from monarch.runtime.frames import main_thread_frame

_STALE = (
    "This process group was given up when the mesh recovered from a failure. "
    "Create it again, and with it the models and device meshes that use it."
)
_CHECK_SECONDS = 0.05
_FUTURE_WAITERS = ("_engine_run_backward", "wait", "wait_all")


class World:
    def __init__(
        self,
        rank: int,
        size: int,
        connect: Callable[[], dist.Store],
        epoch: int,
        scratch: str,
        gpu: torch.device | None,
    ) -> None:
        """`scratch` begins the paths of files that the ranks share. `gpu` is one that the rank has to itself."""
        self.rank, self.size, self._connect_to_store = rank, size, connect
        self._store: dist.Store | None = None
        self.activity = Activity()
        self.backlog = Backlog()
        self.groups: dict[str, Group] = {}
        self.is_replaying = False
        """Set while a replaced rank runs a cell by itself: `new_group` then finds the groups that it has joined."""
        self._epoch, self._scratch, self._gpu = epoch, scratch, gpu
        self._released_epoch = -1
        self._connecting_store: dist.Store | None = None
        self._is_blind = not c10d_hooks.has(*c10d_hooks.COUNTING)
        self._closing = threading.Lock()
        self.adopt_others()
        if not self._is_blind:
            self._torch_create = c10d_hooks.replace_group_creation(self._create)
            connect_groups_apart(self.find)

    @property
    def store(self) -> dist.Store:
        """Connected on first use, since a mesh with no process group may never need it."""
        if self._store is None:
            self._store = self._connect_to_store()
        return self._store

    @property
    def has_nccl(self) -> bool:
        return any(group.has_nccl for group in list(self.groups.values()))

    def move_to(self, store: dist.Store) -> None:
        """Meet at another store from now on, as the host of the old one has been lost."""
        self._store, self._connecting_store = store, None

    def find(self, handle: dist.ProcessGroup) -> Group | None:
        group = self.groups.get(handle.group_name)
        return group if group and group.handle is handle else None

    def meet_to_destroy(self, handle: dist.ProcessGroup) -> None:
        """NCCL waits for the other members when a group is destroyed, where nothing can release it."""
        if (group := self.find(handle)) and not group.can_abandon_waits:
            self._meet(group.spec, "destroy_process_group")

    def forget(self, handle: dist.ProcessGroup) -> None:
        """The user has destroyed a group. Its count stays, for the members that have not."""
        if group := self.find(handle):
            self.activity.counts.update(group.counts())
            group.stale_reason = "This process group has been destroyed."
            del self.groups[group.spec.name]

    def end_batches(self) -> None:
        """A cell that fails within a batch leaves it open, and it would swallow all later operations."""
        self.activity.waits.has_failed |= c10d_hooks.end_batches()

    def ledger(self) -> Ledger:
        """Safe on any thread."""
        activity, waits = self.activity, self.activity.waits
        errands = activity.errands()  # Before and after counting, as a thread may end or begin meanwhile.
        counts = activity.counts.copy()
        unfinished: list[Op] = []
        failed: set[str] = set()
        for group in list(self.groups.values()):
            if group.has_failed:
                failed.add(group.spec.name)
            if issued := group.counts():
                counts |= issued
                unfinished += group.unfinished()
        errands += activity.errands()
        is_broken = waits.has_failed or bool(failed) or waits.release_reason is not None
        return Ledger(
            counts=counts,
            background=frozenset(activity.background.copy()),
            threaded=frozenset(group for group, _ in errands),
            fed=frozenset(group for group, errand in errands if not errand.is_self_contained),
            deserted=activity.deserted(),
            unfinished=tuple(unfinished),
            awaited=self._awaited(),
            is_broken=is_broken,
            broken_groups=frozenset(waits.broken_groups | failed),
            is_blind=self._is_blind,
            has_nccl=self.has_nccl,
            groups_named=c10d_hooks.groups_named(),
        )

    def release(
        self, reason: str, close: bool, epoch: int, spared: Collection[str], interrupt: Callable[[], None]
    ) -> bool:
        """Make every operation raise until `reconnect`, but for threads' on the `spared` groups. Safe on any thread.

        Connections stay open unless `close` is set, so that ranks can finish what all of them have issued.
        Returns whether there are groups whose operations end without raising, and with garbage. The cell must not
        use that, so it is sent an `interrupt` beforehand, unless it is waiting where the release ends it.
        """
        with self._closing:
            if epoch < self._epoch:  # It was overtaken by the recovery that it was meant to precede.
                return False
            self._released_epoch = epoch
            if self.has_nccl and not self._awaited():
                interrupt()
            self._release(reason, close, self._sparable(spared) - self.activity.waits.broken_groups)
            return self.has_nccl

    def _sparable(self, names: Collection[str]) -> set[str]:
        """Aborting one NCCL group may wait for the GPU, and so for another."""
        return {name for name, group in self.groups.copy().items() if name in names and group.can_abandon_waits}

    def _release(self, reason: str, close: bool, spared: Collection[str]) -> None:
        self.activity.waits.release(reason, spared)
        self.adopt_others()
        released = {name: group for name, group in self.groups.copy().items() if name not in spared}
        self.activity.waits.broken_groups.update(released)
        groups = [group for group in released.values() if close or not group.can_abandon_waits]
        if self.has_nccl:
            self.backlog.prepare_for_abort()
        c10d_hooks.close_backends([backend for group in groups for backend in group.open_backends()])

    def can_reconnect(self) -> bool:
        hooks_exist = not self._is_blind and c10d_hooks.has(*c10d_hooks.SWAPPING)
        return hooks_exist and all(group.can_reconnect for group in self.groups.values())

    def reconnect(self, epoch: int, specs: Sequence[GroupSpec], spared: Collection[str]) -> None:
        """Connect these groups afresh, unless spared, joining those that are new to this rank. Others become stale."""
        spared = self._sparable(spared)
        with self._closing:
            self._epoch = epoch
            self._release("the groups are being connected again", close=True, spared=spared)
        mine = [spec for spec in specs if self.rank in spec.members and spec.name not in spared]
        self._give_up(self.groups.keys() - {spec.name for spec in mine} - spared)
        for spec in mine:
            if group := self.groups.get(spec.name):
                self._reconnect(group)
            else:
                self._connect(spec, 0, dist.PrefixStore("default_pg", self.store), {"group_desc": spec.description})
                if spec.is_default:
                    c10d_hooks.set_default_group(self.groups[spec.name].handle)
        self.backlog.start_afresh()
        self.activity.start_afresh([spec.name for spec in mine], spared)

    def settle(self, spared: Collection[str]) -> None:
        """Let operations that every member has issued finish."""
        for name in sorted(self.groups.keys() - spared):
            self.groups[name].settle()

    def _reconnect(self, group: Group) -> None:
        """On a spare thread, which is left behind if a member dies meanwhile. It would keep its store busy."""
        store, self._connecting_store = self._connecting_store or self.store.clone(), None
        place, made = self._meeting_place(group.spec, 0), []
        with self._board(place, group.spec) as board:
            keys = dist.PrefixStore(place, store)
            done = self.activity.waits.in_helper(lambda: made.append(group.connect_again(keys)))
            finished = threading.Event()
            done.add_done_callback(lambda _: finished.set())
            while not finished.wait(_CHECK_SECONDS):
                if self._released_epoch >= self._epoch:
                    raise CollectiveAbandoned("another rank failed while the groups were being connected again")
        for error in done.value():
            raise error
        group.switch_to(made[0], board)
        self._connecting_store = store

    @contextlib.contextmanager
    def _board(self, place: str, spec: GroupSpec) -> Iterator[Board]:
        """Around connecting a group, by the end of which every member has opened its board."""
        board = Board(self._scratch + place.replace("/", "-"), spec.members, self.rank)
        try:
            yield board
        finally:
            board.unlink()

    def _give_up(self, names: Collection[str]) -> None:
        for group in sorted((self.groups.pop(name) for name in names), key=lambda each: each.spec.is_default):
            group.stale_reason = _STALE
            with contextlib.suppress(ValueError, AssertionError):  # Destroying the default group destroys all.
                _destroy(group.handle)

    def adopt_others(self) -> None:
        """Track the groups that were created past `_create`."""
        for handle, backend, members in c10d_hooks.registered_groups():
            if handle.group_name not in self.groups and self._is_trackable(backend):
                is_default = handle is dist.group.WORLD
                spec = GroupSpec(handle.group_name, members, backend, PATIENCE, is_default, handle.group_desc)
                self._track(Group(spec, self.rank, handle, self.activity))

    def _track(self, group: Group) -> None:
        self.groups[group.spec.name] = group
        if not group.can_abandon_waits:
            track_nccl_groups(self.find)

    def _is_trackable(self, backend: str) -> bool:
        in_mesh = not dist.is_initialized() or (dist.get_rank(), dist.get_world_size()) == (
            self.rank,
            self.size,
        )
        return in_mesh and set(c10d_hooks.devices_of(backend).values()) <= {"gloo", "nccl"}

    def _create(
        self,
        size: int,
        rank: int,
        members: list[int],
        backend: str,
        store: dist.Store,
        name: str,
        **options: Any,
    ) -> Any:
        """Takes the place of torch's function that creates a group."""
        is_member = self.rank in members if members else (rank, size) == (self.rank, self.size)
        if not is_member or not self._is_trackable(backend):
            return self._torch_create(size, rank, members, backend, store, name, **options)
        timeout = options.pop("timeout", None) or PATIENCE
        everyone = tuple(members or range(size))
        spec = GroupSpec(name, everyone, str(backend), timeout, not members, options.get("group_desc"))
        joined = self.groups.get(name) if self.is_replaying else None
        if joined and joined.spec.members == spec.members:
            return joined.handle, c10d_hooks.store_of(joined.handle)
        handle = self._connect(spec, self._meet(spec, "new_group"), store, options)
        return handle, c10d_hooks.store_of(handle)

    def _connect(self, spec: GroupSpec, attempt: int, parent: dist.Store, options: dict[str, Any]) -> Any:
        is_gloo = set(c10d_hooks.devices_of(spec.backend).values()) == {"gloo"}
        place, kind = self._meeting_place(spec, attempt), GlooGroup if is_gloo else dist.ProcessGroup
        loops = c10d_hooks.creating_gloo_drowsy() if spec.is_default else contextlib.nullcontext()
        # A gloo group would inherit the default group's GPU, but not on a replaced rank.
        options = options | {"device_id": None if is_gloo else options.get("device_id") or self._gpu}
        with self._board(place, spec) as board, c10d_hooks.creating_groups_as(kind), loops:
            handle, _ = self._torch_create(
                len(spec.members),
                spec.members.index(self.rank),
                [] if spec.is_default else list(spec.members),
                dist.Backend(spec.backend),
                dist.PrefixStore(place, self.store),
                spec.name,
                timeout=CONNECT_TIMEOUT,
                **options,
            )
            c10d_hooks.warm_up(c10d_hooks.backends_of(handle))
        c10d_hooks.set_timeout(c10d_hooks.backends_of(handle), spec.timeout)
        c10d_hooks.complete_registration(handle, spec, dist.PrefixStore(f"{spec.name}/", parent))
        self._track(Group(spec, self.rank, handle, self.activity, board))
        return handle

    def _meeting_place(self, spec: GroupSpec, attempt: int) -> str:
        members = zlib.crc32(repr(spec.members).encode())
        return f"groups/{self._epoch}/{spec.name}/{members}/{attempt}"

    def _meet(self, spec: GroupSpec, call: str) -> int:
        """Wait until every member is making this call for the group. Returns how many times that has been tried."""
        key = Key(call, spec.name, spec.members)
        self.activity.admit(key, key.kind)
        op = self.activity.count(key, key.kind)
        keys = dist.PrefixStore(f"{self._meeting_place(spec, op.number)}/{call}", self.store)
        meet(self.activity, op, keys, len(spec.members))
        return op.number

    def _awaited(self) -> tuple[Op, ...]:
        waits, main = self.activity.waits, threading.main_thread().ident or 0
        if op := waits.by_thread.get(main):
            return (op,)
        if waits.futures and main_thread_frame().f_code.co_name in _FUTURE_WAITERS:
            return tuple(op for op in waits.futures.copy() if op.key not in self.activity.background)
        return ()


_destroy = dist.destroy_process_group
