"""Calling a method on a mesh of actors."""

import copy
import functools
import importlib
import inspect
import pickle
import random
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Literal, NoReturn, Self, overload

from monarch.runtime.actor import EndpointMethod, Mode
from monarch.runtime.calls import Combine, Each, Forward, Gather, Target, only
from monarch.runtime.context import context
from monarch.runtime.future import Future
from monarch.runtime.messages import Call
from monarch.runtime.node import Node, local_node
from monarch.runtime.port import NoPort, Port
from monarch.runtime.serialize import Delivery, HeldElsewhere, Payload, dump_arguments
from monarch.runtime.shape import Shape
from monarch.runtime.value_mesh import ValueMesh

_TENSOR_ENDPOINTS = "monarch.tensor.endpoints"
"""By name, as it is built on this package."""

_FIRST = range(1)
_random = random.SystemRandom()  # It leaves the user's seeded streams alone, and differs between forks.


class Interface:
    """What a caller knows of a method. It has the signature, to refuse wrong arguments at once."""

    def __init__(self, member: EndpointMethod[..., Any] | Callable[..., Any]) -> None:
        self.is_endpoint = isinstance(member, EndpointMethod)
        endpoint = member if isinstance(member, EndpointMethod) else EndpointMethod(member, Mode.QUEUED)
        self.is_control, self.has_port = endpoint.mode is Mode.CONTROL, endpoint.has_port
        self.propagate = endpoint.propagate
        # Defaults and annotations are left out, so that a mesh can be sent to any process.
        signature = inspect.signature(endpoint.method, follow_wrapped=False, annotation_format=Format.STRING)
        self._parameters = [
            (each.name, int(each.kind), each.default is not each.empty) for each in signature.parameters.values()
        ]
        self._accepted: set[tuple[Any, ...]] = set()

    def serialize(
        self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], positions: Sequence[int] | None = None
    ) -> Payload:
        form = (self.has_port, len(args), *kwargs)
        if form not in self._accepted:
            try:
                self._signature().bind(*[None] * (1 + self.has_port), *args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{target.name}(): {error}") from None
            self._accepted.add(form)
        return serialize_arguments(target, args, kwargs, positions)

    def _signature(self) -> inspect.Signature:
        parameter: Any = inspect.Parameter
        return inspect.Signature(
            [
                parameter(name, kind, default=None if has_default else parameter.empty)
                for name, kind, has_default in self._parameters
            ]
        )


class Stream[R]:
    """Replies in their order of arrival. `for` gives a Future of each, and `async for` the values."""

    def __init__(self, replies: Iterable[Future[R]]) -> None:
        self._replies = iter(replies)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Future[R]:
        return next(self._replies)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        for reply in self._replies:
            return await reply
        raise StopAsyncIteration


class Endpoint[**P, R]:
    """A method of every actor in a mesh. Each way of calling it sends at once, and none waits."""

    def __init__(self, method: str, interface: Interface, target: Target) -> None:
        self._method, self._interface, self._target = method, interface, target
        self._all = range(len(target.addresses))

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every actor, for a `ValueMesh` of the results."""
        return self._gather(args, kwargs, self._all, self._to_value_mesh)

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the only actor, for its result."""
        if (count := len(self._all)) != 1:
            raise ValueError(f"call_one requires exactly 1 actor, but mesh has {count}; slice it, or use call")
        return self._gather(args, kwargs, _FIRST, only)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call one actor, picked at random, for its result."""
        return self._gather(args, kwargs, [_random.choice(self._all)], only)

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Stream[R]:
        """Call every actor, for the results in the order in which they arrive."""
        return Stream(self._each(args, kwargs, by_arrival=True))

    def call_each(self, /, *args: P.args, **kwargs: P.kwargs) -> list[Future[R]]:
        """Call every actor, for one Future each, in rank order. Dead ranks do not keep the others from it."""
        return self._each(args, kwargs, by_arrival=False)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call every actor, with no reply. As nobody receives an exception, one fails the actor."""
        self._cast(local_node(), self._interface.serialize(self._target, args, kwargs), self._all, None, 0)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call every actor, for distributed tensors that hold the results. The endpoint needs `propagate`."""
        result: R = importlib.import_module(_TENSOR_ENDPOINTS).rref(self, args, kwargs)
        return result

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        name = self._target.name
        raise TypeError(f"{name} is an endpoint: use {name}.call(...), .call_one(...) or .broadcast(...)")

    def __repr__(self) -> str:
        return f"Endpoint({self._target.name!r}, {self._target.shape.extent})"

    @functools.cached_property
    def _whole(self) -> Shape:
        return Shape.whole(self._target.shape.extent)

    def _to_value_mesh(self, values: dict[int, R]) -> ValueMesh[R]:
        return ValueMesh(self._whole, values)

    def _gather(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        combine: Combine,
    ) -> Future[Any]:
        target, node = self._target, local_node()
        payload = self._interface.serialize(target, args, kwargs, positions)
        gather = Gather(node, target, positions, combine)
        gather.check_ended()
        future = gather.future
        if future.done():
            gather.close()
            return future
        self._cast(node, payload, positions, node.address, gather.reply_id)
        if context().actor_instance.mesh_id == target.mesh_id and self._own_position() in positions:
            future.before_waiting = self._refuse_to_wait_for_itself
        return future

    def _each(self, args: tuple[Any, ...], kwargs: dict[str, Any], by_arrival: bool) -> list[Future[R]]:
        payload, node = self._interface.serialize(self._target, args, kwargs), local_node()
        each = Each(node, self._target, by_arrival)
        self._cast(node, payload, self._all, node.address, each.reply_id)
        each.check_ended()
        if (own := self._own_position()) is not None:
            each.futures[-1 if by_arrival else own].before_waiting = self._refuse_to_wait_for_itself
        return each.futures

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any], port: Port[R] | None, to_one: bool) -> None:
        positions = [_random.choice(self._all)] if to_one else self._all
        payload, node = self._interface.serialize(self._target, args, kwargs, positions), local_node()
        if port is None or isinstance(port, NoPort):
            self._cast(node, payload, positions, None, 0)
        elif self._interface.has_port and port.rank < 0:  # The actors get the channel itself, and may send many items.
            self._cast(node, payload, positions, port.address, port.port_id)
        else:
            forward = Forward(node, self._target, positions, port)
            self._cast(node, payload, positions, node.address, forward.reply_id)
            forward.check_ended()

    def _cast(
        self, node: Node, payload: Payload, positions: Sequence[int], reply_to: str | None, reply_id: int
    ) -> None:
        _, shape, addresses, mesh_id = self._target
        body = node.pack(payload, addresses if positions is self._all else [addresses[at] for at in positions])
        interface, ranks = self._interface, shape.ranks
        shared = (shape.extent.dims, self._method, interface.is_control, interface.has_port, reply_to, reply_id, body)
        node.cast(Call, mesh_id, [(addresses[at], ranks[at], at) for at in positions], shared)

    def _own_position(self) -> int | None:
        """Where the calling actor is among those called, if the call would join its own queue."""
        caller, ranks = context().actor_instance, self._target.shape.ranks
        is_queued = caller.mesh_id == self._target.mesh_id and not self._interface.is_control
        return ranks.index(caller.place.rank) if is_queued and caller.place.rank in ranks else None

    def _refuse_to_wait_for_itself(self, is_blocking: bool) -> None:
        waiter = context().actor_instance
        if waiter.life and self._own_position() is not None and waiter.life.would_wait_for_itself(is_blocking):
            raise RuntimeError(
                f"{self._target.name} would wait for ever: an actor handles one message at a time, so it cannot wait "
                "for its own endpoint. Call the method directly, or wait in a @concurrent_endpoint."
            )


class PlainMethod:
    """A method of a mesh's actors that is not marked as an endpoint."""

    def __init__(self, method: str, interface: Interface, target: Target) -> None:
        self._method, self._interface, self._target = method, interface, target

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{self._target.name} is not annotated as an endpoint: put @endpoint above it, or use as_endpoint()"
        )

    call = call_one = choose = stream = broadcast = __call__


@overload
def as_endpoint[**P, R](
    method: Callable[P, Awaitable[R]], *, propagate: Any = None, explicit_response_port: Literal[False] = False
) -> Endpoint[P, R]: ...
@overload
def as_endpoint[**P, R](
    method: Callable[P, R], *, propagate: Any = None, explicit_response_port: Literal[False] = False
) -> Endpoint[P, R]: ...
@overload
def as_endpoint[R, **P](
    method: Callable[Concatenate[Port[R], P], object], *, propagate: Any = None, explicit_response_port: Literal[True]
) -> Endpoint[P, R]: ...
def as_endpoint(method: Any, *, propagate: Any = None, explicit_response_port: bool = False) -> Any:
    """Call a method that has no `@endpoint`, as in `as_endpoint(mesh.method).call(...)`."""
    if not isinstance(method, PlainMethod):
        raise ValueError(f"as_endpoint takes a mesh's method that is not an endpoint already, not {method!r}")
    interface = copy.copy(method._interface)
    interface.has_port, interface.propagate = explicit_response_port, propagate
    return Endpoint(method._method, interface, method._target)


def send[R](
    endpoint: Endpoint[..., R],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Call all actors, or one at random, and have each reply go to `port`. With no port, nobody replies."""
    if selection not in ("all", "choose"):
        raise ValueError(f'selection must be "all" or "choose", not {selection!r}')
    _checked(endpoint)._send(tuple(args), dict(kwargs), port, to_one=selection == "choose")


class Accumulator[**P, R, A]:
    """Folds an endpoint's replies into one value, in their order of arrival."""

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint, self._identity, self._combine = _checked(endpoint), identity, combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        return self._endpoint._gather(args, kwargs, self._endpoint._all, self._fold)

    def _fold(self, values: dict[int, R]) -> A:
        return functools.reduce(self._combine, values.values(), self._identity)


def _checked[**P, R](endpoint: Endpoint[P, R]) -> Endpoint[P, R]:
    if not isinstance(endpoint, Endpoint):
        raise TypeError(f"{endpoint!r} is not an endpoint. Pass `mesh.method` for a method that has @endpoint.")
    return endpoint


def serialize_arguments(
    target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], positions: Sequence[int] | None = None
) -> Payload:
    try:
        return dump_arguments(args, kwargs)
    except HeldElsewhere as held:
        hand_over = held.hand_over
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise TypeError(f"the arguments of {target.name}() cannot be pickled: {error}") from error
    chosen = range(len(target.addresses)) if positions is None else positions
    addresses, ranks = [target.addresses[at] for at in chosen], [target.shape.ranks[at] for at in chosen]
    again = functools.partial(serialize_arguments, target, args, kwargs)
    return hand_over(again, Delivery(target.name, addresses, ranks, is_call=bool(target.mesh_id)))
