"""What an actor has created, and stops before it ends itself."""

from collections.abc import Callable

from monarch.runtime import future as futures
from monarch.runtime.future import Future

Stopper = Callable[[str], Future[None]]
"""Starts to stop something, for a reason. It must not block."""


class Owner:
    """The meshes and buffers of one actor, or of the root. Each takes itself off its list when it has ended."""

    def __init__(self) -> None:
        self.procs: dict[object, Stopper] = {}
        self.others: dict[object, Stopper] = {}

    def stop_all(self, reason: str) -> Future[None]:
        """Procs go first, since the actors on them finish their queues, and may need the others for that."""
        return _stop(self.procs, reason).and_then(lambda: _stop(self.others, reason))


def _stop(owned: dict[object, Stopper], reason: str) -> Future[None]:
    return futures.all_done([stop(reason) for stop in list(owned.values())])


ROOT = Owner()
