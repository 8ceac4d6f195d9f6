"""Calling actors: a mesh of them, and its endpoints."""

import inspect
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, ParamSpec, Self, TypeVar, cast

from monarch.runtime import addresses, calls
from monarch.runtime.actor import Actor, EndpointMethod, Mode, endpoints_of, is_async
from monarch.runtime.calls import Each, Gather, Target
from monarch.runtime.context import context
from monarch.runtime.future import Creation, Future
from monarch.runtime.messages import Call, Spawn
from monarch.runtime.node import Node, local_node
from monarch.runtime.serialize import Payload, dump_arguments
from monarch.runtime.shape import MeshView, Shape
from monarch.runtime.value_mesh import ValueMesh

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")

_only = operator.itemgetter(0)


class Interface:
    """What a caller knows of an endpoint. It has the signature, to refuse wrong arguments at once."""

    def __init__(self, endpoint: EndpointMethod[..., Any]) -> None:
        self.is_control = endpoint.mode is Mode.CONTROL
        # Defaults and annotations are left out, so that a mesh can be sent to any process.
        self._signature = inspect.Signature(
            [
                each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else None)
                for each in inspect.signature(endpoint.method, follow_wrapped=False).parameters.values()
            ]
        )
        self._accepted: set[tuple[Any, ...]] = set()

    def serialize(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
        form = (len(args), *kwargs)
        if form not in self._accepted:
            try:
                self._signature.bind(None, *args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{name}(): {error}") from None
            self._accepted.add(form)
        return _dump_arguments(name, args, kwargs)


class Endpoint(Generic[P, R]):
    """A method of every actor in a mesh. Each way of calling it sends at once, and none waits."""

    def __init__(self, actor_id: str, method: str, interface: Interface, target: Target) -> None:
        self._actor_id, self._method, self._interface, self._target = actor_id, method, interface, target

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every actor, for a `ValueMesh` of the results."""
        extent = self._target.shape.extent
        return self._gather(args, kwargs, lambda values: ValueMesh.of(extent, values))

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the only actor, for its result."""
        if (count := len(self._target.addresses)) != 1:
            raise ValueError(f"call_one requires exactly 1 actor, but mesh has {count}; slice it, or use call")
        return self._gather(args, kwargs, _only)

    def call_each(self, /, *args: P.args, **kwargs: P.kwargs) -> list[Future[R]]:
        """Call every actor, for one Future each, in rank order. Dead ranks do not keep the others from it."""
        payload, node = self._interface.serialize(self._target.name, args, kwargs), local_node()
        each = Each(node, self._target)
        self._cast(node, payload, node.address, each.reply_id)
        each.check_ended()
        return each.futures

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call every actor, with no reply. As nobody receives an exception, one fails the actor."""
        self._cast(local_node(), self._interface.serialize(self._target.name, args, kwargs), None, 0)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        name = self._target.name
        raise TypeError(f"{name} is an endpoint: use {name}.call(...), .call_one(...) or .broadcast(...)")

    def _gather(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], combine: Callable[[list[Any]], Any]
    ) -> Future[Any]:
        payload, node = self._interface.serialize(self._target.name, args, kwargs), local_node()
        gather = Gather(node, self._target, combine)
        gather.check_ended()
        if not gather.future.done():
            self._cast(node, payload, node.address, gather.reply_id)
        return gather.future

    def _cast(self, node: Node, payload: Payload, reply_to: str | None, reply_id: int) -> None:
        _, shape, receivers = self._target
        body, dims = node.pack(payload, receivers), shape.extent.dims
        actor, method, is_control = self._actor_id, self._method, self._interface.is_control
        for position, address in enumerate(receivers):
            node.send(address, Call(actor, method, is_control, reply_to, reply_id, position, dims, body))


class ActorMesh(MeshView, Creation):
    """One actor on each proc of a mesh. Its attributes are the actor's endpoints."""

    def __init__(
        self, actor_id: str, endpoints: dict[str, Interface | None], shape: Shape, procs: Sequence[str]
    ) -> None:
        self._actor_id, self._endpoints, self._shape, self._procs = actor_id, endpoints, shape, procs
        self._name = actor_id.rpartition("-")[0]
        self._addresses = tuple(procs[rank] for rank in shape.ranks)
        for method, interface in endpoints.items():
            if interface:
                target = Target(f"{self._name}.{method}", shape, self._addresses)
                setattr(self, method, Endpoint(actor_id, method, interface, target))

    @property
    def initialized(self) -> Future[None]:
        """Done when every proc has taken the actor. An error in `__init__` shows in the first call."""
        return calls.ping(Target(f"{self._name}.__init__", self._shape, self._addresses))

    def _view(self, shape: Shape) -> Self:
        return type(self)(self._actor_id, self._endpoints, shape, self._procs)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_endpoints", ()):
            raise AttributeError(f"the actor has no endpoint {name!r}")

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(f"{self._name}.{name} is not annotated as an endpoint: put @endpoint above it")

        refuse.__dict__.update(call=refuse, call_one=refuse, broadcast=refuse)
        return refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._actor_id, self._endpoints, self._shape, self._procs)

    def __repr__(self) -> str:
        return f"ActorMesh({self._name!r}, {self.extent})"


def take(mesh: A, positions: Sequence[int]) -> A:
    """A one-dimensional view of any ranks of a mesh, by flat position."""
    assert isinstance(mesh, MeshView)
    return mesh._view(mesh._shape.take(positions))


def new_actor_id(name: str) -> str:
    return f"{name}-{addresses.token()}"


def reference(actor_id: str, actor_class: type[A], shape: Shape, procs: Sequence[str]) -> A:
    """The mesh of an actor that has been spawned, typed as its class. `procs` is the whole root mesh."""
    return cast(A, ActorMesh(actor_id, _describe_methods(actor_class), shape, procs))


def spawn(
    actor_id: str,
    actor_class: type[A],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    shape: Shape,
    procs: Sequence[str],
    on_main_thread: bool = False,
    root: str | None = None,
) -> A:
    """Create an actor on the procs of a shape. One that needs signals can ask for the main thread.

    `root` is the process whose debugger it reports to: by default, the one that its spawner does.
    """
    if not (isinstance(actor_class, type) and issubclass(actor_class, Actor)):
        raise ValueError(f"{actor_class!r} cannot be spawned: it must be a subclass of monarch.actor.Actor")
    args, kwargs = arguments
    try:
        inspect.signature(actor_class).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{actor_class.__name__}(): {error}") from None
    has_loop = is_async(actor_class)
    mesh = reference(actor_id, actor_class, shape, procs)
    node, receivers = local_node(), [procs[rank] for rank in shape.ranks]
    body = node.pack(_dump_arguments(actor_class.__name__, (actor_class, *args), kwargs), receivers)
    root = root or context().actor_instance.root or node.address
    for position, rank in enumerate(shape.ranks):
        places = (position, shape.extent.dims, rank, shape.root.dims)
        node.send(procs[rank], Spawn(actor_id, *places, root, on_main_thread, has_loop, body))
    return mesh


def _describe_methods(actor_class: type) -> dict[str, Interface | None]:
    """Each endpoint with its interface, and each other public method with None."""
    endpoints = endpoints_of(actor_class)
    for name in endpoints:
        if name in ("stop", "initialized") or (name != "get" and hasattr(ActorMesh, name)):
            raise ValueError(f"{actor_class.__name__}.{name} collides with ActorMesh.{name}; rename it")
    methods = inspect.getmembers_static(actor_class, inspect.isfunction)
    plain: dict[str, Interface | None] = {name: None for name, _ in methods if not name.startswith("_")}
    return plain | {name: Interface(each) for name, each in endpoints.items()}


def _dump_arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    try:
        return dump_arguments(args, kwargs)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise TypeError(f"the arguments of {name}() cannot be pickled: {error}") from error
