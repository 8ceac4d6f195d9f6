"""A timed wait on a `SimpleQueue`, the only queue that signal handlers and Ctrl-C cannot corrupt."""

import queue
from typing import TypeVar

T = TypeVar("T")


def get_within(items: "queue.SimpleQueue[T]", seconds: float | None) -> T:
    """For the queue's only reader. Raises `queue.Empty` when the time is up.

    Before Python 3.13, `get` waits for ever if its time runs out while it first takes the queue's lock, as when the
    thread is preempted there. A `get_nowait` that finds nothing leaves that lock taken.
    """
    try:
        return items.get_nowait()
    except queue.Empty:
        pass
    return items.get(timeout=seconds)
