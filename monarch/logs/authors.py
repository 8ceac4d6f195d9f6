"""In a proc: which actor, and which of its cells, the running code works for. Threads get that with their errand."""

import dataclasses
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

from monarch.logs import orders
from monarch.runtime.context import Instance, context

cell: ContextVar[int] = ContextVar("monarch_cell", default=0)


class Author(NamedTuple):
    actor: Instance | None
    cell: int


@dataclasses.dataclass
class Errand:
    """What a thread was started for, or one job of a pool, whose thread outlives it."""

    author: Author
    order: orders.Order | None = None
    is_job: bool = False
    is_self_contained: bool = False
    """As the only job of a pool is. Other threads may get more work from a cell, through a queue."""
    is_over: bool = False
    ordered_at: float = dataclasses.field(default_factory=time.monotonic)
    raised_at: float = 0

    @property
    def is_doubted(self) -> bool:
        return bool(self.order and self.order.is_doubted)

    @property
    def has_deserted(self) -> bool:
        """It raised, and cells have started nothing since that could take its place."""
        return bool(self.order) and self.raised_at > _last_ordered_at


_NOBODY = Author(None, 0)
_errands: weakref.WeakKeyDictionary[threading.Thread, Errand] = weakref.WeakKeyDictionary()
_first_jobs: weakref.WeakKeyDictionary[ThreadPoolExecutor, Errand] = weakref.WeakKeyDictionary()
_last_ordered_at = 0.0


def author() -> Author:
    actor = context().actor_instance
    return Author(actor, cell.get()) if actor.root else errand().author


def errand() -> Errand:
    """That of this thread. An actor's own thread has a new one each time."""
    known, actor = _errands.get(threading.current_thread()), context().actor_instance
    if actor.root and not (known and known.is_job):
        return Errand(author(), is_self_contained=True)
    return known or Errand(_NOBODY)


def install() -> None:
    start, submit, report = threading.Thread.start, ThreadPoolExecutor.submit, threading.excepthook

    def start_for_author(thread: threading.Thread) -> None:
        _errands[thread] = _new_errand(is_job=False)
        start(thread)

    def submit_for_author(
        pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if isinstance(pool, getattr(sys.modules.get("concurrent.futures.interpreter"), "InterpreterPoolExecutor", ())):
            return submit(pool, job, *args, **kwargs)  # Another interpreter shares no object with this one.
        ordered = _new_errand(is_job=True)
        first = _first_jobs.setdefault(pool, ordered)
        first.is_self_contained = first is ordered
        return submit(pool, _work_on, ordered, job, *args, **kwargs)

    def note_and_report(failure: threading.ExceptHookArgs) -> None:
        errand().raised_at = time.monotonic()
        report(failure)

    threading.excepthook = note_and_report
    threading.Thread.start = start_for_author  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_for_author  # type: ignore[method-assign, assignment]


def _new_errand(is_job: bool) -> Errand:
    global _last_ordered_at
    is_cells = cell.get() and threading.current_thread() is threading.main_thread()
    ordered = Errand(author(), orders.place() if is_cells else errand().order, is_job)
    if ordered.order:
        _last_ordered_at = ordered.ordered_at
    return ordered


def _work_on(ordered: Errand, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _errands[threading.current_thread()] = ordered
    try:
        return job(*args, **kwargs)
    except BaseException:
        ordered.raised_at = time.monotonic()
        raise
    finally:
        ordered.is_over = True
