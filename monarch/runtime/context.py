"""Who is running, and where the current message was sent."""

import dataclasses
import functools
import importlib
import os
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from monarch.runtime.errors import MeshFailure
from monarch.runtime.node import local_node
from monarch.runtime.ownership import ROOT, Owner
from monarch.runtime.shape import NO_DIMENSIONS, ONE_PLACE, Dims, Extent, Point, Shape

_PROC_MESHES = "monarch.hosts.proc_mesh"
"""By name, as they are built on this package."""


class Origin(NamedTuple):
    """How a mesh of actors came to be. `shape` is their view of `procs`."""

    name: str
    class_name: str
    creator: Instance | None
    shape: Shape
    procs: tuple[str, ...]
    group: str
    """Names a mesh of procs that all live in one process. Empty for procs that are processes."""

    def path(self, position: int) -> str:
        """One of the actors, after the chain of those that own it."""
        if self.creator is None:
            return self.name
        point = Point(position, self.shape.extent)
        return f"{self.creator}.<{self.class_name} {self.name}{point or ''}>"


class Life(Protocol):
    """What runs an actor."""

    owner: Owner
    callers: set[str]

    def stop_after_message(self, reason: str) -> None: ...
    def supervise(self, failure: MeshFailure) -> None: ...
    def fail(self, error: BaseException | None, report: str) -> None: ...
    def would_wait_for_itself(self, is_blocking: bool) -> bool: ...


_load_origin: Callable[[bytes], Origin] = functools.lru_cache(64)(pickle.loads)


def actor_id_of(mesh_id: str, rank: int) -> str:
    return f"{mesh_id}[{rank}]"


@dataclasses.dataclass(frozen=True, repr=False)
class Instance:
    """One actor, or the root: the script or kernel itself."""

    mesh_id: str
    rank: Point
    """Its fixed place in the mesh that it was spawned on."""
    place: Point
    """Its place in the whole mesh of procs."""
    root: str
    """The address of the script, kernel or coordinator that it works for. Empty for those themselves."""
    pickled_origin: bytes = dataclasses.field(compare=False)
    life: Life | None = dataclasses.field(default=None, compare=False)
    """None for the root, and in copies."""

    @property
    def origin(self) -> Origin:
        if not self.root:
            return Origin(self.name, self.name, None, ONE_PLACE, (local_node().address,), "")
        return _load_origin(self.pickled_origin)

    @functools.cached_property
    def name(self) -> str:
        return self.mesh_id.rpartition("-")[0] or self.mesh_id

    @property
    def actor_id(self) -> str:
        return actor_id_of(self.mesh_id, self.place.rank) if self.root else self.mesh_id

    @property
    def class_name(self) -> str:
        return self.origin.class_name

    @property
    def creator(self) -> Instance | None:
        return self.origin.creator

    @property
    def proc_id(self) -> str:
        origin = self.origin
        name = os.path.basename(origin.procs[self.place.rank])
        return f"{name}/{origin.group}.{self.place.rank}" if origin.group else name

    @property
    def proc_mesh(self) -> Any:
        """The procs that its mesh was spawned on."""
        origin = self.origin
        return importlib.import_module(_PROC_MESHES).ProcMesh(origin.shape, origin.procs, group=origin.group)

    @property
    def proc(self) -> Any:
        """Its own proc, as a mesh with no dimensions."""
        return self.proc_mesh.slice(**self.rank)

    def stop(self, reason: str | None = None) -> None:
        """Stop this actor once its present message is done. That is no failure."""
        self._life().stop_after_message(reason or "the actor stopped itself")

    def abort(self, reason: str | None = None) -> None:
        """Fail this actor: its callers get `SupervisionError`, and its owner is told."""
        self._life().fail(None, f"It aborted: {reason or 'no reason was given'}")

    kill = abort

    def _life(self) -> Life:
        if self.life is None:
            raise RuntimeError("Only an actor can end itself, through `context().actor_instance`.")
        return self.life

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mesh_id, self.rank, self.place, self.root, self.pickled_origin)

    def __repr__(self) -> str:
        return self.origin.path(self.rank.rank) if self.root else self.name


class Context:
    __slots__ = ("_dims", "_position", "actor_instance", "on_exit")

    def __init__(self, actor_instance: Instance, position: int, dims: Dims) -> None:
        self.actor_instance = actor_instance
        self._position = position
        self._dims = dims
        self.on_exit: Callable[[BaseException | None], None] | None = None
        """For the debugger: is told how the endpoint ended, before its caller is."""

    def exit(self, error: BaseException | None) -> None:
        tell, self.on_exit = self.on_exit, None
        if tell:
            tell(error)

    @property
    def message_rank(self) -> Point:
        """This actor's place in the view that the current message was sent to."""
        return Point(self._position, Extent.of(self._dims))

    def __repr__(self) -> str:
        return repr(self.actor_instance)


_NOWHERE = Point(0, NO_DIMENSIONS)
_ROOT = Context(Instance("<root>", _NOWHERE, _NOWHERE, "", b""), 0, ())

current: ContextVar[Context] = ContextVar("monarch_context", default=_ROOT)


def context() -> Context:
    """The running actor and its current message. Outside an actor, this is the root, with no dimensions."""
    return current.get()


def current_rank() -> Point:
    return context().message_rank


def current_size() -> dict[str, int]:
    return dict(current_rank().extent.dims)


def current_actor_name() -> str:
    return context().actor_instance.actor_id


def current_owner() -> Owner:
    life = context().actor_instance.life
    return life.owner if life else ROOT


def root_address() -> str:
    """The script, kernel or coordinator that the caller works for."""
    return context().actor_instance.root or local_node().address
