"""Meshes of hosts and of procs."""

import logging
import math
import sys
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from monarch.hosts import limits
from monarch.hosts.change import Change
from monarch.hosts.client import current_environment, host_client
from monarch.runtime import actor_mesh, calls
from monarch.runtime.actor import Actor
from monarch.runtime.future import Creation, Future
from monarch.runtime.messages import SetLogLevel
from monarch.runtime.node import local_node
from monarch.runtime.port import Port
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import Extent, MeshView, Shape

A = TypeVar("A", bound=Actor)


class ProcMesh(MeshView, Creation):
    """A labelled array of processes. Slices and copies sent in messages are references: they cannot stop it."""

    def __init__(
        self,
        shape: Shape,
        procs: tuple[str, ...],
        directory: Port[tuple[str, Payload]] | None = None,
        is_owner: bool = False,
    ) -> None:
        """`directory` is sent the name and mesh of each actor that is spawned."""
        self._directory = directory
        self._shape = shape
        self._procs = procs
        self._is_owner = is_owner
        self._stopped: Future[None] | None = None

    @property
    def addresses(self) -> tuple[str, ...]:
        """Where this view's procs are, in rank order."""
        return tuple(self._procs[rank] for rank in self._shape.ranks)

    @property
    def is_owner(self) -> bool:
        return self._is_owner

    @property
    def initialized(self) -> Future[bool]:
        """True once every proc is running."""
        return calls.ping(calls.Target("spawn_procs", self._shape, self.addresses)).then(lambda _: True)

    def spawn(self, name: str, actor_class: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Create `actor_class(*args, **kwargs)` on each proc. Returns an `ActorMesh`, typed as the class."""
        if self._stopped:
            raise RuntimeError("`ProcMesh` has already been stopped")
        mesh = actor_mesh.spawn(actor_mesh.new_actor_id(name), actor_class, (args, kwargs), self._shape, self._procs)
        if self._directory:
            self._directory.send((name, dump(mesh)))
        return mesh

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """End the processes and their children. It starts at once, and may be called again."""
        if not self._is_owner:
            raise ValueError("This ProcMesh is a slice or a copy. Only the one from spawn_procs can be stopped.")
        self._stopped = self._stopped or host_client().stop(self._procs, reason)
        return self._stopped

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
        if self._stopped:
            raise RuntimeError("`ProcMesh` has already been stopped")
        printing = host_client().set_printing(self._procs, self._shape.ranks, stream_to_client, aggregate_window_sec)
        for address in self.addresses:
            local_node().send(address, SetLogLevel(level))
        return Change([printing, self.initialized])

    def _view(self, shape: Shape) -> Self:
        return type(self)(shape, self._procs, self._directory)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shape, self._procs, self._directory)

    def __repr__(self) -> str:
        return f"ProcMesh({self.extent})"


class HostMesh(MeshView):
    """Machines on which procs can be started."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def spawn_procs(self, per_host: Mapping[str, int] | None = None) -> ProcMesh:
        """Start processes, as in `spawn_procs({"gpus": 4})`. The mesh is returned, and usable, at once.

        They inherit this process's environment, directory and `sys.path`.
        """
        extent = checked_extent({**self.sizes, **(per_host or {})})
        preload: list[str] = [module for module in ("torch", "torch._dynamo") if module in sys.modules]
        preload += ["monarch.collectives.c10d_hooks"] if preload else []  # Each proc would otherwise load it.
        procs = host_client().start_printed(extent, current_environment(preload))
        return ProcMesh(Shape.whole(extent), procs, is_owner=True)

    def _view(self, shape: Shape) -> Self:
        return type(self)(shape)

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def this_host() -> HostMesh:
    """The machine that the caller runs on. It has no dimensions."""
    return HostMesh(Shape.whole(Extent([], [])))


def checked_extent(sizes: Mapping[str, int]) -> Extent:
    for label, size in sizes.items():
        if not isinstance(label, str) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{label}={size!r} is not a dimension: its size must be a whole number, at least 1.")
    extent = Extent.of(sizes.items())
    limits.check_room_for(extent.nelements)
    return extent
