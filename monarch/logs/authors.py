"""In a proc: which actor, and which of its cells, the running code works for. Threads inherit that."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

from monarch.runtime.context import Instance, context

cell: ContextVar[int] = ContextVar("monarch_cell", default=0)


class Author(NamedTuple):
    actor: Instance | None
    cell: int


_NOBODY = Author(None, 0)
_inherited: weakref.WeakKeyDictionary[threading.Thread, Author] = weakref.WeakKeyDictionary()


def author() -> Author:
    actor = context().actor_instance
    return Author(actor, cell.get()) if actor.root else _inherited.get(threading.current_thread(), _NOBODY)


def install() -> None:
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_for_author(thread: threading.Thread) -> None:
        _inherited[thread] = author()
        start(thread)

    def submit_for_author(
        pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        return submit(pool, _work_for, author(), job, *args, **kwargs)

    threading.Thread.start = start_for_author  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_for_author  # type: ignore[method-assign, assignment]


def _work_for(submitter: Author, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _inherited[threading.current_thread()] = submitter
    return job(*args, **kwargs)
