"""A mesh of actors, and spawning one."""

import inspect
import pickle
from annotationlib import Format
from collections.abc import Sequence
from typing import Any, Self, cast, get_origin

from monarch.runtime import addresses, calls, faults
from monarch.runtime import future as futures
from monarch.runtime.actor import Actor, EndpointMethod, is_async, members_of
from monarch.runtime.calls import Target
from monarch.runtime.context import Origin, context, current_owner, root_address
from monarch.runtime.dispatch import local_dispatcher
from monarch.runtime.endpoints import Endpoint, Interface, PlainMethod, serialize_arguments
from monarch.runtime.future import Creation, Future
from monarch.runtime.messages import Spawn
from monarch.runtime.node import local_node
from monarch.runtime.serialize import Delivery
from monarch.runtime.shape import MeshView, Shape
from monarch.runtime.supervision import Supervision


class ActorMesh(MeshView, Creation):
    """One actor on each proc of a mesh. Its attributes are the actor's endpoints.

    Slices, and copies that were sent in messages, are references: they cannot stop it.
    """

    _supervision: Supervision | None = None
    _refusal: Exception | None = None

    def __init__(
        self, mesh_id: str, methods: dict[str, Interface], shape: Shape, procs: Sequence[str], group: str = ""
    ) -> None:
        self._mesh_id, self._methods, self._shape, self._procs, self._group = mesh_id, methods, shape, procs, group
        self._name = mesh_id.rpartition("-")[0]
        self._addresses = tuple(procs[rank] for rank in shape.ranks)
        if "get" in methods and methods["get"].is_endpoint:
            self.__getattr__("get")

    @property
    def initialized(self) -> Future[None]:
        """Done when every proc has taken the actor. An error in `__init__` shows in the first call."""
        if self._refusal:
            refused: Future[None] = futures.pending()
            futures.fail(refused, self._refusal)
            return refused
        return calls.ping(Target(f"{self._name}.__init__", self._shape, self._addresses), self._group)

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """End the actors, after what they own. A running message finishes, and queued ones are dropped."""
        if self._supervision is None:
            raise NotImplementedError("This ActorMesh is a slice or a copy. Only the one from spawn can be stopped.")
        return self._supervision.stop(reason)

    def _view(self, shape: Shape) -> Self:
        return type(self)(self._mesh_id, self._methods, shape, self._procs, self._group)

    def __getattr__(self, name: str) -> Any:
        interface = vars(self).get("_methods", {}).get(name)
        if interface is None:
            raise AttributeError(f"the actor has no endpoint {name!r}", name=name, obj=self)
        target = Target(f"{self._name}.{name}", self._shape, self._addresses, self._mesh_id)
        return vars(self).setdefault(
            name, (Endpoint if interface.is_endpoint else PlainMethod)(name, interface, target)
        )

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name, each in self._methods.items() if each.is_endpoint)})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._mesh_id, self._methods, self._shape, self._procs, self._group)

    def __repr__(self) -> str:
        return f"ActorMesh({self._name!r}, {self.extent})"


def take[A](mesh: A, positions: Sequence[int]) -> A:
    """A one-dimensional view of any ranks of a mesh, by flat position."""
    assert isinstance(mesh, MeshView)
    return mesh._view(mesh._shape.take(positions))


def urgent_delivery(name: str, mesh: object) -> Delivery:
    assert isinstance(mesh, ActorMesh)
    return Delivery(name, mesh._addresses, mesh._shape.ranks, is_urgent=True)


def new_actor_id(name: str) -> str:
    return f"{name}-{addresses.token()}"


def reference[A](mesh_id: str, actor_class: type[A], shape: Shape, procs: Sequence[str]) -> A:
    """The mesh of an actor that has been spawned, typed as its class. `procs` is the whole root mesh."""
    return cast(A, ActorMesh(mesh_id, _describe_methods(actor_class), shape, procs))


def spawn[A](
    mesh_id: str,
    actor_class: type[A],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    shape: Shape,
    procs: Sequence[str],
    on_main_thread: bool = False,
    root: str | None = None,
    *,
    group: str = "",
    is_owned: bool = False,
    refusal: Exception | None = None,
) -> A:
    """Create an actor on the procs of a shape. One that needs signals can ask for the main thread.

    `root` is the process whose debugger it reports to: by default, the one that its spawner does.
    Unless it `is_owned` by the caller, its failure is only printed, and it lasts as long as its proc.
    `refusal` is for `initialized` to raise, where the procs are known to take no more actors.
    """
    actor_class = get_origin(actor_class) or actor_class  # As of `Store[int]`.
    if not (isinstance(actor_class, type) and issubclass(actor_class, Actor)):
        raise ValueError(f"{actor_class!r} cannot be spawned: it must be a subclass of monarch.actor.Actor")
    args, kwargs = arguments
    try:
        inspect.signature(actor_class, annotation_format=Format.STRING).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{actor_class.__name__}(): {error}") from None
    has_loop = is_async(actor_class)
    mesh = ActorMesh(mesh_id, _describe_methods(actor_class), shape, procs, group)
    mesh._refusal = refusal
    node, creator = local_node(), context().actor_instance
    local_dispatcher()
    payload = serialize_arguments(Target(actor_class.__name__, shape, mesh._addresses), (actor_class, *args), kwargs)
    body = node.pack(payload, mesh._addresses)
    class_name = f"{actor_class.__module__}.{actor_class.__name__}"
    origin = Origin(mesh._name, class_name, creator, shape, tuple(procs), group)
    owner = None
    if is_owned:
        tell = creator.life.supervise if creator.life else faults.report
        mesh._supervision = Supervision(node, mesh, mesh_id, origin, current_owner(), tell)
        owner = (node.address, mesh._supervision.reply_id)
    shared = (root or root_address(), owner, group, pickle.dumps(origin), on_main_thread, has_loop, body)
    receivers = [(procs[rank], rank, position) for position, rank in enumerate(shape.ranks)]
    node.cast(Spawn, mesh_id, receivers, (shape.extent.dims, shape.root.dims, *shared))
    return cast(A, mesh)


def _describe_methods(actor_class: type) -> dict[str, Interface]:
    """The endpoints, and the other public methods."""
    methods = {}
    for name, member in members_of(actor_class).items():
        if isinstance(member, EndpointMethod):
            if name != "get" and hasattr(ActorMesh, name):
                raise ValueError(f"{actor_class.__name__}.{name} collides with ActorMesh.{name}; rename it")
            methods[name] = Interface(member)
        elif inspect.isfunction(member) and not name.startswith("_"):
            methods[name] = Interface(member)
    return methods
