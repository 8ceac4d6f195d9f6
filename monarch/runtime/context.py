"""Who is running, and where the current message was sent."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from monarch.runtime.shape import Dims, Extent, Point


@dataclass(frozen=True)
class Instance:
    """One actor. `rank` is its fixed place in the mesh that it was spawned on."""

    name: str
    actor_id: str
    rank: Point
    place: Point
    """Its place in the whole mesh of procs."""
    root: str
    """The address of the script, kernel or coordinator that it works for. Empty for those themselves."""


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


_NOWHERE = Point(0, Extent([], []))
_ROOT = Context(Instance("<root>", "<root>", _NOWHERE, _NOWHERE, ""), 0, ())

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
