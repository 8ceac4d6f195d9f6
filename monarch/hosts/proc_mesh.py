"""Meshes of procs."""

import importlib
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol, Self

from monarch.hosts import limits
from monarch.hosts.change import Change
from monarch.hosts.client import host_client
from monarch.hosts.lease import Lease, start_inside, start_processes
from monarch.hosts.setup import Setup
from monarch.runtime import actor_mesh, addresses, calls, columns
from monarch.runtime.actor import Actor
from monarch.runtime.context import context
from monarch.runtime.dispatch import local_dispatcher
from monarch.runtime.future import Creation, Future
from monarch.runtime.messages import SetLogLevel
from monarch.runtime.node import local_node
from monarch.runtime.port import Port
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import ONE_PLACE, Extent, MeshView, Point, Shape
lazy from monarch.hosts.host_mesh import HostMesh  # Which is built on this module.

_STOPPED = "`ProcMesh` has already been stopped"


class Allocation(Protocol):
    def start(self, setup: Setup | None) -> Lease: ...


class ProcMesh(MeshView, Creation):
    """A labelled array of processes. Slices and copies sent in messages are references: they cannot stop it."""

    def __init__(
        self,
        shape: Shape,
        procs: tuple[str, ...],
        directory: Port[tuple[str, Payload]] | None = None,
        group: str = "",
    ) -> None:
        """`directory` is sent the name and mesh of each actor that is spawned. See `Origin` for `group`."""
        self._directory = directory
        self._shape = shape
        self._procs = procs
        self._group = group
        self._lease: Lease | None = None
        self._is_owner = False
        self._times_entered = 0

    @classmethod
    def owning(cls, lease: Lease) -> Self:
        mesh = cls(lease.shape, lease.procs, group=lease.group)
        mesh._lease, mesh._is_owner = lease, True
        return mesh

    @classmethod
    def from_alloc(cls, alloc: Allocation, setup: Setup | None = None) -> Self:
        """Start the procs of an allocation. `setup` is as `bootstrap` in `spawn_procs`."""
        if not hasattr(alloc, "start"):
            raise TypeError(f"from_alloc takes what `allocator.allocate(spec)` returns, not {alloc!r}.")
        return cls.owning(alloc.start(setup))

    @property
    def addresses(self) -> tuple[str, ...]:
        """Where this view's procs are, in rank order."""
        return tuple(self._procs[rank] for rank in self._shape.ranks)

    @property
    def is_owner(self) -> bool:
        return self._is_owner

    @property
    def initialized(self) -> Future[bool]:
        """True once every proc is running, and has run its `setup`."""
        local_dispatcher()  # The proc may be this process.
        return calls.ping(calls.Target("spawn_procs", self._shape, self.addresses), self._group).then(lambda _: True)

    @property
    def host_mesh(self) -> HostMesh:
        if len(self) != 1:
            raise NotImplementedError("host_mesh is only for a mesh of one proc. Slice this one first.")
        agent = addresses.agent_of(self.addresses[0])
        return HostMesh(ONE_PLACE, (agent,) if agent else ())

    def spawn[A: Actor](self, name: str, Class: type[A], *args: Any, **kwargs: Any) -> A:
        """Create `Class(*args, **kwargs)` on each proc. Returns an `ActorMesh`, typed as the class.

        The caller owns it: it is told of the actors' failures, and they end when it does.
        """
        if not isinstance(name, str):
            raise TypeError(f'spawn takes a name and then the class, as in spawn("trainer", Trainer), not {name!r}.')
        mesh = actor_mesh.spawn(
            actor_mesh.new_actor_id(name),
            Class,
            (args, kwargs),
            self._shape,
            self._procs,
            group=self._group,
            is_owned=True,
            refusal=RuntimeError(_STOPPED) if self._stopped else None,
        )
        if self._directory:
            self._directory.send((name, dump(mesh)))
        return mesh

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """End the actors, the processes and their children. It starts at once, and may be called again."""
        return self._own_lease().stop(reason)

    def logging_option(
        self, stream_to_client: bool = True, aggregate_window_sec: float | None = None, level: int = logging.INFO
    ) -> Change:
        """Choose how the procs' output is printed, and set their `logging` level. The log keeps all of it.

        With a window, similar lines are summarised once in that many seconds. It takes effect at once; `await`,
        `.get()` and `asyncio.run` wait until it has.
        """
        if aggregate_window_sec is not None and not stream_to_client:
            raise RuntimeError("Cannot set aggregate_window_sec without streaming: pass stream_to_client=True.")
        if aggregate_window_sec is not None and not 0 <= aggregate_window_sec < math.inf:
            raise ValueError(f"aggregate_window_sec must be a number of seconds, or None, not {aggregate_window_sec}.")
        if not isinstance(level, int) or not 0 <= level <= 255:
            raise ValueError(f"level must be a number from 0 to 255, such as logging.INFO, not {level!r}.")
        self._require_live()
        if self._group or not addresses.agent_of(self._procs[0]):  # They print as their process does.
            return Change([self.initialized])
        printing = host_client().set_printing(self._procs, self._shape.ranks, stream_to_client, aggregate_window_sec)
        for address in self.addresses:
            local_node().send(address, SetLogLevel(level))
        return Change([printing, self.initialized])

    def activate(self) -> Any:
        """Make torch's operations run on every proc, from now on or until the end of the `with` block."""
        return self._device_mesh().activate()

    def rank_tensor(self, dim: str | Sequence[str]) -> Any:
        """Each proc's index along a dimension, or along several, as a distributed tensor."""
        return self._device_mesh().rank(dim)

    def rank_tensors(self) -> dict[str, Any]:
        return {label: self.rank_tensor(label) for label in self.extent}

    def to_table(self) -> str:
        """Each proc's coordinates, and its rank in the whole mesh."""
        rows = ([*Point(at, self.extent).values(), rank] for at, rank in enumerate(self._shape.ranks))
        return columns.align([[*self.extent, "rank"], *rows], str.rjust)

    def _device_mesh(self) -> Any:
        # By name, as the engine is built on this package.
        return importlib.import_module("monarch.tensor.api").spawn_tensor_engine(self)

    def sync_workspace(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("Files belong to hosts: call sync_workspace on the HostMesh.")

    def _view(self, shape: Shape) -> Self:
        view = type(self)(shape, self._procs, self._directory, self._group)
        view._lease = self._lease
        return view

    @property
    def _stopped(self) -> bool:
        return bool(self._lease and self._lease.stopped)

    def _require_live(self) -> None:
        if self._stopped:
            raise RuntimeError(_STOPPED)

    def _own_lease(self) -> Lease:
        if not (self._is_owner and self._lease):
            raise ValueError("This ProcMesh is a slice or a copy. Only the one from spawn_procs can be stopped.")
        return self._lease

    async def __aenter__(self) -> Self:
        self._own_lease()
        self._require_live()
        self._times_entered += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._times_entered -= 1
        if not self._times_entered:
            await self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shape, self._procs, self._directory, self._group)

    def __repr__(self) -> str:
        return f"ProcMesh({self.extent})"


def this_proc() -> ProcMesh:
    """The process that the caller runs in. It has no dimensions."""
    proc: ProcMesh = context().actor_instance.proc
    return proc


def proc_mesh(
    *, gpus: int | None = None, hosts: int = 1, env: Mapping[str, str] | None = None, setup: Setup | None = None
) -> ProcMesh:
    """Start `hosts * gpus` processes on this machine, by default one for each GPU, with the variables `env`."""
    return ProcMesh.owning(start_processes(_hosts_by_gpus(hosts, gpus, env or {}), setup, env))


def local_proc_mesh(*, gpus: int | None = None, hosts: int = 1) -> ProcMesh:
    """Like `proc_mesh`, but the procs are inside this process, and share its globals and `os.environ`."""
    return ProcMesh.owning(start_inside(_hosts_by_gpus(hosts, gpus, {})))


def _hosts_by_gpus(hosts: int, gpus: int | None, variables: Mapping[str, str]) -> Extent:
    if gpus is None:
        gpus = limits.gpu_count({**os.environ, **variables}.get("CUDA_VISIBLE_DEVICES")) or 1
    return checked_extent({"hosts": hosts, "gpus": gpus})


def checked_extent(sizes: Mapping[str, int], is_here: bool = True) -> Extent:
    """Procs that are to run on this machine must also fit it."""
    for label, size in sizes.items():
        if not isinstance(label, str) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{label}={size!r} is not a dimension: its size must be a whole number, at least 1.")
    extent = Extent.of(sizes.items())
    if is_here:
        limits.check_room_for(extent.nelements)
    return extent
