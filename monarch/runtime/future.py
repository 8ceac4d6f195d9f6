"""A result that will arrive, readable from any thread or event loop."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self

from monarch.runtime.ipython import interactive_shell

_ATTEND_SECONDS = 0.1


class Future[T]:
    """The outcome of a call. Read it with `get()` or `await`, as often as you like.

    It is settled with a function, which the first reader runs. That keeps unpickling, which can run any
    code, off the thread that receives messages.
    """

    __slots__ = ("_callbacks", "_error", "_lock", "_produce", "_reading", "_settled", "_value", "before_waiting")

    _callbacks: list[Callable[[], object]]
    _error: BaseException | None
    _lock: threading.Lock
    _produce: Callable[[], T] | None
    _reading: threading.RLock
    _settled: bool
    _value: T
    before_waiting: Callable[[bool], None] | None
    """Raises if the wait could never end. It is told whether the wait blocks its thread."""

    def __init__(self) -> None:
        raise TypeError("a Future cannot be constructed; calls such as `actor.method.call()` return one")

    def done(self) -> bool:
        return self._settled

    def get(self, timeout: float | None = None) -> T:
        """Wait for the value, or raise the error. After a `TimeoutError` the Future can be read again."""
        self._wait(timeout)
        if (error := self._read()) is not None:
            raise error.with_traceback(None)
        return self._value

    result = get

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait, and return the error if there is one."""
        self._wait(timeout)
        return self._read()

    def as_asyncio(self) -> asyncio.Future[T]:
        """A future of the running loop. Cancelling it does not cancel the work."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[T] = loop.create_future()

        def finish() -> None:
            if waiter.cancelled():
                return
            if (error := self._read()) is not None:
                waiter.set_exception(error)
            else:
                waiter.set_result(self._value)

        def attend() -> None:
            if not waiter.done() and not self._settled:
                try:
                    _while_waiting()
                except KeyboardInterrupt:
                    waiter.cancel()
                loop.call_later(_ATTEND_SECONDS, attend)

        self.when_done(lambda: call_in_loop(loop, finish))
        if _is_users_cell():
            loop.call_later(_ATTEND_SECONDS, attend)
        return waiter

    def __await__(self) -> Generator[Any, None, T]:
        if self._settled:
            return self.get()
        if self.before_waiting:
            self.before_waiting(False)
        return (yield from self.as_asyncio().__await__())

    def when_done(self, callback: Callable[[], object]) -> None:
        """Run a callback on whichever thread settles the Future. It must neither block nor raise."""
        with self._lock:
            if not self._settled:
                self._callbacks.append(callback)
                return
        callback()

    def then[U](self, convert: Callable[[T], U]) -> Future[U]:
        """A Future of the converted value."""
        converted: Future[U] = pending()
        converted.before_waiting = self.before_waiting
        self.when_done(lambda: settle(converted, lambda: convert(self.get())))
        return converted

    def and_then[U](self, start: Callable[[], Future[U]]) -> Future[U]:
        """The outcome of work that begins when this is done, however that is. `start` must not block."""
        outcome: Future[U] = pending()

        def begin() -> None:
            second = start()
            second.when_done(lambda: settle(outcome, second.get))

        self.when_done(begin)
        return outcome

    def _wait(self, timeout: float | None) -> None:
        if timeout is not None:
            check_timeout(timeout)
        if self._settled:
            return
        if self.before_waiting:
            self.before_waiting(True)
        _warn_if_blocking_a_loop()
        if not is_done_within(self, timeout):
            raise TimeoutError(f"no result after {timeout} s")

    def _read(self) -> BaseException | None:
        with self._reading:
            if self._produce is not None:
                try:
                    self._value = self._produce()
                except Exception as error:  # Unpickling runs user code. Every reader gets the error.
                    self._error = error
                self._produce = None
        return self._error


def pending() -> Future[Any]:
    future: Future[Any] = object.__new__(Future)
    future._callbacks = []
    future._error = future._produce = future.before_waiting = None
    future._lock = threading.Lock()
    future._reading = threading.RLock()
    future._settled = False
    return future


def settle[T](future: Future[T], produce: Callable[[], T]) -> None:
    """Give a Future its outcome: what `produce` returns or raises. Only the first outcome counts."""
    with future._lock:
        if future._settled:
            return
        future._produce = produce
        future._settled = True
        callbacks, future._callbacks = future._callbacks, []
    for callback in callbacks:
        callback()


def fail(future: Future[Any], error: Exception) -> None:
    def raise_error() -> None:
        raise error

    settle(future, raise_error)


def finished[T](value: T) -> Future[T]:
    future: Future[T] = pending()
    settle(future, lambda: value)
    return future


def all_done(futures: Sequence[Future[Any]]) -> Future[None]:
    """Done when each of the futures is, whatever their outcomes."""
    done: Future[None] = pending()
    arrivals = itertools.count()

    def count() -> None:
        if next(arrivals) == len(futures):
            settle(done, lambda: None)

    for future in futures:
        future.when_done(count)
    count()
    return done


def all_of[T](futures: Sequence[Future[T]]) -> Future[list[T]]:
    """The values of all, or the first error to arrive. Their outcomes must be cheap and safe to read on any thread."""
    together: Future[list[T]] = pending()

    def fail_early(future: Future[T]) -> None:
        if isinstance(error := future.exception(), Exception):
            fail(together, error)

    for future in futures:
        future.when_done(functools.partial(fail_early, future))
    all_done(futures).when_done(lambda: settle(together, lambda: [future.get() for future in futures]))
    return together


def in_thread[T](work: Callable[[], T], name: str) -> Future[T]:
    """Start some work that blocks."""
    done: Future[T] = pending()

    def run() -> None:
        try:
            value = work()
        except Exception as error:  # Whoever reads the Future gets it.
            fail(done, error)
        else:
            settle(done, lambda: value)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name=name, daemon=True).start()
    return done


def block_on[T](future: Future[T]) -> Future[T]:
    """Wait where the caller has no way to `await`, and so should not be told to. Returns the Future, done."""
    is_done_within(future, None)
    return future


def is_done_within(future: Future[Any], seconds: float | None) -> bool:
    """Wait, without reading the outcome."""
    gate = threading.Lock()
    gate.acquire()
    future.when_done(gate.release)
    if _acquire(gate, seconds):
        return True
    with future._lock:
        if not future._settled:
            future._callbacks.remove(gate.release)
        return future._settled


def call_in_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    """Schedule a callback from another thread. If the loop has closed, nobody is waiting for it."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


class Creation:
    """Something that is returned before it exists. `await x` and `x.get()` wait for it, and return it."""

    @property
    def initialized(self) -> Future[Any]:
        raise NotImplementedError

    def get(self, timeout: float | None = None) -> Self:
        self.initialized.get(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self.initialized.__await__()
        return self


def set_while_waiting(attend: Callable[[], None]) -> None:
    """Have a cell that waits for a Future call this now and then. The debugger shows its prompt that way."""
    global _while_waiting
    _while_waiting = attend


_while_waiting: Callable[[], None] = lambda: None  # noqa: E731


def _acquire(gate: threading.Lock, timeout: float | None) -> bool:
    if timeout is not None or not _is_users_cell():
        return gate.acquire(timeout=-1 if timeout is None else timeout)
    while not gate.acquire(timeout=_ATTEND_SECONDS):
        _while_waiting()
    return True


def check_timeout(seconds: float, name: str = "timeout") -> None:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, at least 0, not {seconds}")


def _is_users_cell() -> bool:
    return bool(interactive_shell()) and threading.current_thread() is threading.main_thread()


def _warn_if_blocking_a_loop() -> None:
    # A notebook's cells always run inside a loop, where blocking is what the user expects.
    if asyncio._get_running_loop() is not None and not _is_users_cell():
        warnings.warn("Future.get() blocks the running event loop; use `await` instead", stacklevel=4)
