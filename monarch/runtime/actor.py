"""Defining actors: the base class, and the decorators that mark endpoints."""

import enum
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Generator
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    Protocol,
    Self,
    overload,
)

if TYPE_CHECKING:
    from monarch.runtime.endpoints import Endpoint
    from monarch.runtime.future import Future
    from monarch.runtime.port import Port
    from monarch.runtime.shape import MeshView, Shape

    class _AsMesh(MeshView):
        """A mesh is typed as its actor's class, so to a type checker an actor has a mesh's methods too."""

        def _view(self, shape: Shape) -> Self: ...
        @property
        def initialized(self) -> Future[None]: ...
        def stop(self, reason: str = ...) -> Future[None]: ...
        def __await__(self) -> Generator[Any, None, Self]: ...
else:
    _AsMesh = object


class Actor(_AsMesh):
    """State that lives in a proc, and whose `@endpoint` methods other processes can call.

    It handles one message at a time. If its endpoints are `def`, it has a thread of its own and may block.
    If they are `async def`, it has an event loop of its own.

    It may define `__supervise__(self, failure)`, which is told when an actor that it spawned fails and returns
    whether it has handled that, and `__cleanup__(self, exc)`, which runs when it stops or fails.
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


class EndpointMethod[**P, R]:
    """A method that is marked as an endpoint."""

    def __init__(self, method: Callable[..., Any], mode: Mode, has_port: bool = False, propagate: Any = None) -> None:
        self.method, self.mode, self.has_port, self.propagate = method, mode, has_port, propagate

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type | None = None) -> Endpoint[P, R]: ...
    else:

        def __get__(self, instance, owner=None):
            # Inside the actor it is an ordinary method, so that `super().step()` works.
            return self if instance is None else self.method.__get__(instance, owner)


class _Mark(Protocol):
    @overload
    def __call__[**P, R](self, method: Callable[Concatenate[Any, P], Awaitable[R]], /) -> EndpointMethod[P, R]: ...
    @overload
    def __call__[**P, R](self, method: Callable[Concatenate[Any, P], R], /) -> EndpointMethod[P, R]: ...


class _MarkWithPort(Protocol):
    def __call__[R, **P](self, method: Callable[Concatenate[Any, Port[R], P], object], /) -> EndpointMethod[P, R]: ...


@overload
def endpoint[**P, R](method: Callable[Concatenate[Any, P], Awaitable[R]]) -> EndpointMethod[P, R]: ...
@overload
def endpoint[**P, R](method: Callable[Concatenate[Any, P], R]) -> EndpointMethod[P, R]: ...
@overload
def endpoint(
    *, propagate: Any = None, explicit_response_port: Literal[False] = False, instrument: bool = True
) -> _Mark: ...
@overload
def endpoint(
    *, propagate: Any = None, explicit_response_port: Literal[True], instrument: bool = True
) -> _MarkWithPort: ...
def endpoint(
    method: Any = None, *, propagate: Any = None, explicit_response_port: bool = False, instrument: bool = True
) -> Any:
    """Let other processes call a method, as in `mesh.method.call(...)`.

    With `explicit_response_port`, the method gets a `Port` after `self`, and replies through that whenever it likes.
    """

    def mark(method: Callable[..., Any]) -> EndpointMethod[..., Any]:
        if isinstance(method, EndpointMethod):
            raise ValueError("@endpoint does not wrap @endpoint or @concurrent_endpoint; use one of them")
        return EndpointMethod(method, Mode.QUEUED, explicit_response_port, propagate)

    return mark if method is None else mark(method)


@overload
def concurrent_endpoint[**P, R](method: Callable[Concatenate[Any, P], Awaitable[R]]) -> EndpointMethod[P, R]: ...
@overload
def concurrent_endpoint(
    *, propagate: Any = None, explicit_response_port: Literal[False] = False, instrument: bool = True
) -> _Mark: ...
@overload
def concurrent_endpoint(
    *, propagate: Any = None, explicit_response_port: Literal[True], instrument: bool = True
) -> _MarkWithPort: ...
def concurrent_endpoint(
    method: Any = None, *, propagate: Any = None, explicit_response_port: bool = False, instrument: bool = True
) -> Any:
    """An async endpoint that runs as a task, while its actor goes on to the next message."""

    def mark(method: Callable[..., Any]) -> EndpointMethod[..., Any]:
        if isinstance(method, EndpointMethod):
            raise ValueError("@concurrent_endpoint does not wrap @endpoint; use it in place of that")
        if not inspect.iscoroutinefunction(method):
            raise ValueError("@concurrent_endpoint can only wrap async endpoints")
        return EndpointMethod(method, Mode.CONCURRENT, explicit_response_port, propagate)

    return mark if method is None else mark(method)


def control_endpoint[**P, R](method: Callable[Concatenate[Any, P], R]) -> EndpointMethod[P, R]:
    """An endpoint that skips the queue and runs on a thread of its own, even while its actor is busy."""
    return EndpointMethod(method, Mode.CONTROL)


def members_of(actor_class: type) -> dict[str, Any]:
    return {name: member for ancestor in reversed(actor_class.__mro__) for name, member in vars(ancestor).items()}


def endpoints_of(actor_class: type) -> dict[str, EndpointMethod[..., Any]]:
    return {name: member for name, member in members_of(actor_class).items() if isinstance(member, EndpointMethod)}


def is_async(actor_class: type) -> bool:
    """Whether the actor needs an event loop. A class that is of both kinds is refused."""
    kinds = {
        name: inspect.iscoroutinefunction(each.method)
        for name, each in endpoints_of(actor_class).items()
        if each.mode is not Mode.CONTROL
    }
    if not kinds:
        return any(map(inspect.iscoroutinefunction, members_of(actor_class).values()))
    if len(set(kinds.values())) > 1:
        blocking = ", ".join(name for name, is_coroutine in kinds.items() if not is_coroutine)
        raise ValueError(
            f"{actor_class.__name__} mixes both async and sync endpoints. Make these `async def` too: {blocking}"
        )
    has_loop = any(kinds.values())
    for name in ["__cleanup__"] if has_loop else ["__cleanup__", "__supervise__"]:
        if hasattr(actor_class, name) and inspect.iscoroutinefunction(getattr(actor_class, name)) != has_loop:
            kind, keyword = ("async", "async def") if has_loop else ("sync", "def")
            raise ValueError(f"{actor_class.__name__} has {kind} endpoints, so its {name} must be `{keyword}` too")
    return has_loop
