"""Defining actors: the base class, and the decorators that mark endpoints."""

import enum
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

if TYPE_CHECKING:
    from monarch.runtime.actor_mesh import Endpoint

P = ParamSpec("P")
R = TypeVar("R")


class Actor:
    """State that lives in a proc, and whose `@endpoint` methods other processes can call.

    It handles one message at a time. If its endpoints are `def`, it has a thread of its own and may block.
    If they are `async def`, it has an event loop of its own.
    """

    @functools.cached_property
    def logger(self) -> logging.Logger:
        logger = logging.getLogger(type(self).__name__)
        logger.setLevel(logging.DEBUG)
        return logger


class Mode(enum.Enum):
    QUEUED = enum.auto()
    CONCURRENT = enum.auto()
    CONTROL = enum.auto()


class EndpointMethod(Generic[P, R]):
    """A method that is marked as an endpoint."""

    def __init__(self, method: Callable[..., Any], mode: Mode) -> None:
        self.method = method
        self.mode = mode

    if TYPE_CHECKING:
        # A mesh is typed as its actor's class, so this is what `mesh.method` looks like.
        def __get__(self, instance: object, owner: type | None = None) -> Endpoint[P, R]: ...
    else:

        def __get__(self, instance, owner=None):
            # Inside the actor it is an ordinary method, so that `super().step()` works.
            return self if instance is None else self.method.__get__(instance, owner)


@overload
def endpoint(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> EndpointMethod[P, R]: ...
@overload
def endpoint(method: Callable[Concatenate[Any, P], R]) -> EndpointMethod[P, R]: ...
@overload
def endpoint() -> Callable[[Callable[..., Any]], EndpointMethod[..., Any]]: ...
def endpoint(method: Callable[..., Any] | None = None) -> Any:
    """Let other processes call a method, through `mesh.method.call`, `call_one` or `broadcast`."""
    return endpoint if method is None else EndpointMethod(method, Mode.QUEUED)


def concurrent_endpoint(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> EndpointMethod[P, R]:
    """An async endpoint that runs as a task, while its actor goes on to the next message."""
    if isinstance(method, EndpointMethod):
        raise ValueError("@concurrent_endpoint does not wrap @endpoint; use it in place of that")
    if not inspect.iscoroutinefunction(method):
        raise ValueError("@concurrent_endpoint can only wrap async endpoints")
    return EndpointMethod(method, Mode.CONCURRENT)


def control_endpoint(method: Callable[Concatenate[Any, P], R]) -> EndpointMethod[P, R]:
    """An endpoint that skips the queue and runs on a thread of its own, even while its actor is busy."""
    return EndpointMethod(method, Mode.CONTROL)


def endpoints_of(actor_class: type) -> dict[str, EndpointMethod[..., Any]]:
    members: dict[str, Any] = {}
    for ancestor in reversed(actor_class.__mro__):
        members.update(vars(ancestor))
    return {name: member for name, member in members.items() if isinstance(member, EndpointMethod)}


def is_async(actor_class: type) -> bool:
    kinds = {
        name: inspect.iscoroutinefunction(each.method)
        for name, each in endpoints_of(actor_class).items()
        if each.mode is not Mode.CONTROL
    }
    if len(set(kinds.values())) > 1:
        blocking = ", ".join(name for name, is_coroutine in kinds.items() if not is_coroutine)
        raise ValueError(
            f"{actor_class.__name__} mixes both async and sync endpoints. Make these `async def` too: {blocking}"
        )
    return any(kinds.values())
