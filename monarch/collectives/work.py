"""Waits that can be abandoned.

A thread that is blocked in gloo cannot be freed reliably, by a signal or by closing connections. So the
user's thread never waits in gloo. It sleeps on a queue, which gloo's completion, a release or Ctrl-C can wake.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch.collectives import c10d_hooks, gloo_loops
from monarch.collectives.ledger import Op


class CollectiveAbandoned(RuntimeError):
    """A collective, send or receive cannot complete, because of what another rank did."""


class Waits:
    """Everything in this process that is waiting for other ranks."""

    def __init__(self) -> None:
        self.release_reason: str | None = None
        self.has_failed = False
        self.broken_groups: set[str] = set()
        self._spared: Collection[str] = ()
        self.abandoned: str | None = None
        """The name of the last operation that a release ended."""
        self.by_thread: dict[int, Op] = {}
        self.futures: dict[Op, Callable[[], None]] = {}
        """Operations whose future has been handed out, as to DDP, which waits where we cannot see it."""
        self._sleepers: set[queue.SimpleQueue[Any]] = set()
        self._idle_helpers: list[queue.SimpleQueue[Callable[[], None]]] = []

    def release(self, reason: str, spared: Collection[str] = ()) -> None:
        """The user's threads go on with the `spared` groups."""
        self._spared, self.release_reason = spared, reason
        for sleeper in list(self._sleepers):
            sleeper.put(None)
        for op, wake in self.futures.copy().items():
            if op.key.group not in spared:
                wake()

    def is_released(self, group: str) -> bool:
        """For the calling thread."""
        return self.release_reason is not None and (group not in self._spared or works_for_cell())

    def note_failure(self, group: str) -> None:
        self.has_failed = True
        self.broken_groups.add(group)

    def check(self, name: str) -> None:
        if self.release_reason is not None:
            self.abandoned = name
            raise CollectiveAbandoned(f"{name} was abandoned: {self.release_reason}")

    def sleep(self, op: Op, start: Callable[[Callable[[Any], None]], object], timeout: float | None = None) -> None:
        """Until a release, or until `start` calls the function that it is passed, with anything but None."""
        sleeper: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = threading.get_ident()
        try:
            self._sleepers.add(sleeper)
            self.by_thread[thread] = op
            start(sleeper.put)
            while not self.is_released(op.key.group) and sleeper.get(timeout=timeout) is None:
                pass
        except queue.Empty:
            pass
        finally:
            self.by_thread.pop(thread, None)
            self._sleepers.discard(sleeper)

    def in_helper(self, function: Callable[[], object]) -> torch.futures.Future[Any]:
        """Run a blocking call on a spare thread. The future's value lists the error, if it raised one."""
        done: torch.futures.Future[Any] = torch.futures.Future()

        def job() -> None:
            try:
                # Some waits copy results into tensors, which the caller may have made in this mode.
                with torch.inference_mode():
                    function()
            except Exception as error:  # Such as for a bad argument. The waiter raises it.
                done.set_result([error])
            else:
                done.set_result([])

        try:
            jobs = self._idle_helpers.pop()
        except IndexError:
            jobs = queue.SimpleQueue()
            threading.Thread(target=self._help, args=(jobs,), name="monarch-wait", daemon=True).start()
        jobs.put(job)
        return done

    def finish_helper(self, op: Op, done: torch.futures.Future[Any]) -> None:
        """Wait for a call that `in_helper` started."""
        if not done.done():
            self.sleep(op, done.add_done_callback)
        if not done.done():
            self.check(op.name)
        for error in done.value():
            self.fail(op, error)

    def fail(self, op: Op, error: Exception) -> None:
        self.note_failure(op.key.group)
        self.check(op.name)
        if _is_lost_peer(error):
            self.abandoned = op.name
            raise CollectiveAbandoned(f"{op.name} was abandoned: {error}") from None
        raise error

    def _help(self, jobs: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            jobs.get()()
            self._idle_helpers.append(jobs)


def works_for_cell() -> bool:
    """The main thread does, and those that C++ started, such as autograd's."""
    thread = threading.current_thread()
    return thread is threading.main_thread() or thread.name.startswith("Dummy")


def is_caused_by_others(error: BaseException) -> bool:
    """An error that passes through C++ comes back as a RuntimeError with the original's name and text."""
    if not isinstance(error, RuntimeError):
        return False
    text = f"{type(error).__name__}: {error}"
    is_nccls = "NCCL" in text and any(sign in text for sign in ("abort", "operation failed", "remote process exited"))
    return "CollectiveAbandoned: " in text or is_nccls or _is_lost_peer(error)


def _is_lost_peer(error: BaseException) -> bool:
    text = str(error)
    signs = ("by peer", "Broken pipe", "closed")
    return "caused pair closure" in text or ("gloo" in text and any(sign in text for sign in signs))


class Work(dist.Work):
    """Stands in for gloo's own `Work`."""

    _lack_futures: set[str] = {"send", "recv"}  # noqa: RUF012 (shared on purpose)

    def __init__(self, waits: Waits, op: Op, inner: dist.Work, on_done: Callable[[Work], None]) -> None:
        super().__init__()
        self._waits, self.op, self._inner, self._on_done = waits, op, inner, on_done
        self._helper: torch.futures.Future[Any] | None = None
        self._future: torch.futures.Future[Any] | None = None

    @torch.compiler.disable
    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        future = None if timeout or self._helper else self._inner_future()
        if future is None:
            # A send or receive can be waited for only once.
            self._helper = self._helper or self._waits.in_helper(lambda: self._wait_in_gloo(timeout))
            self._waits.finish_helper(self.op, self._helper)
        else:
            if not future.done():
                self._waits.sleep(self.op, future.add_done_callback)
            self._finish(future)
        self._on_done(self)
        return True

    @torch.compiler.disable
    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is not None:
            return self._future
        future = self._inner.get_future()
        gate: torch.futures.Future[Any] = torch.futures.Future()
        waits = self._waits

        def open_gate(_: object = None) -> None:
            if waits.futures.pop(self.op, None):
                gate.set_result(None)

        def outcome(_: object) -> Any:
            if not future.done():
                waits.check(self.op.name)
            self._on_done(self)
            try:
                return future.wait()
            except RuntimeError as error:
                waits.fail(self.op, error)

        # Only an error raised in `then` reaches a waiter in C++.
        result = self._future = gate.then(outcome)
        waits.futures[self.op] = open_gate
        future.add_done_callback(open_gate)
        if waits.is_released(self.op.key.group):
            open_gate()
        return result

    def is_completed(self) -> bool:
        if self._helper is not None:
            return self._helper.done()
        return self._inner.is_completed()

    def is_success(self) -> bool:
        return self._inner.is_success()

    def result(self) -> list[torch.Tensor]:
        return self._inner.result()

    def exception(self) -> Any:
        return self._inner.exception()

    def _source_rank(self) -> int:
        return c10d_hooks.source_of(self._inner)

    source_rank = _source_rank

    def _wait_in_gloo(self, timeout: timedelta) -> None:
        with gloo_loops.awake_at(timeout):
            self._inner.wait(timeout)

    def _inner_future(self) -> torch.futures.Future[Any] | None:
        if self.op.name not in self._lack_futures:
            with contextlib.suppress(RuntimeError):
                return self._inner.get_future()
            self._lack_futures.add(self.op.name)
        return None

    def _finish(self, future: torch.futures.Future[Any]) -> None:
        if not future.done():
            self._waits.check(self.op.name)
        try:
            self._inner.wait()
        except RuntimeError as error:
            self._waits.fail(self.op, error)
