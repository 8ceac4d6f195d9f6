"""The two kinds of actor: one that has a thread, and one that has an event loop."""

import asyncio
import collections
import contextlib
import inspect
import threading
from collections.abc import Coroutine
from typing import Any

from monarch.runtime.actor import Mode
from monarch.runtime.errors import MeshFailure
from monarch.runtime.future import call_in_loop
from monarch.runtime.mailbox import Mailbox
from monarch.runtime.messages import Call, Spawn
from monarch.runtime.node import Node
from monarch.runtime.runner import CLEANUP_SECONDS, OWNED_SECONDS, Letter, Runner
from monarch.runtime.serialize import NotYet, Payload


class SyncRunner(Runner):
    def __init__(self, node: Node, spawn: Spawn) -> None:
        super().__init__(node, spawn)
        self._mailbox: Mailbox[Letter | tuple[()] | None] | None = Mailbox()
        self._failures: collections.deque[MeshFailure] = collections.deque()
        self._thread: int | None = None

    def run(self) -> None:
        assert self._mailbox
        self._thread = threading.get_ident()
        if not self.was_refused:
            self._construct()
        while (letter := self._mailbox.get()) is not None:
            while self._failures and not self.ending:
                self._supervise(self._failures.popleft())
            if self.ending:
                break
            if letter:
                self._handle(*letter)
            del letter  # Its arguments must not stay alive until the next message.
        with contextlib.suppress(TimeoutError):
            self._stop_owned().get(OWNED_SECONDS)
        self._mailbox = None
        if self.has_cleanup:
            with self._cleaning_up() as error:
                self._actor.__cleanup__(error)
        self._release()

    def would_wait_for_itself(self, is_blocking: bool) -> bool:
        return threading.get_ident() == self._thread

    def _enqueue(self, letter: Letter | tuple[()] | None) -> None:
        if mailbox := self._mailbox:
            mailbox.put(letter)

    def _enqueue_failure(self, failure: MeshFailure) -> None:
        self._failures.append(failure)
        self._enqueue(())

    def _adapt(self, result: Any) -> Any:
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _supervise(self, failure: MeshFailure) -> None:
        try:
            self._judge(failure, self._ask_supervisor(failure))
        except BaseException as error:  # User code: it fails the actor.
            self._judge(failure, False, error)


class AsyncRunner(Runner):
    def __init__(self, node: Node, spawn: Spawn) -> None:
        super().__init__(node, spawn)
        self._loop = asyncio.new_event_loop()
        self._queue: asyncio.Queue[Letter | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._supervising = asyncio.Lock()
        self._serving = self._loop.create_task(self._serve())

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            asyncio.set_event_loop(self._loop)
            life = self._loop.create_task(self._live())
            while not life.done():
                try:
                    self._loop.run_until_complete(life)
                except BaseException as error:  # From a task of the user's: SystemExit and its like end the loop.
                    self._crash(error)

    def would_wait_for_itself(self, is_blocking: bool) -> bool:
        if asyncio._get_running_loop() is not self._loop:
            return False
        return is_blocking or _leads_to(self._serving, asyncio.current_task())

    def interrupt(self) -> None:
        call_in_loop(self._loop, self._serving.cancel)

    def _enqueue(self, letter: Letter | None) -> None:
        call_in_loop(self._loop, self._queue.put_nowait, letter)

    def _enqueue_failure(self, failure: MeshFailure) -> None:
        call_in_loop(self._loop, lambda: self._start(self._supervise(failure)))

    async def _adapt(self, result: Any) -> Any:
        return await result if inspect.iscoroutine(result) else result

    async def _live(self) -> None:
        await asyncio.wait([self._serving])
        self.stop(self._drain_reason or "")
        self._queue = asyncio.Queue()
        if tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(tasks, timeout=CLEANUP_SECONDS)
        await asyncio.wait([self._stop_owned().as_asyncio()], timeout=OWNED_SECONDS)
        if self.has_cleanup:
            with self._cleaning_up() as error:
                # The limit has been reported by then. This only frees the thread.
                async with asyncio.timeout(CLEANUP_SECONDS + 0.5):
                    await self._adapt(self._actor.__cleanup__(error))
        self._release()

    async def _serve(self) -> None:
        if not self.was_refused:
            self._construct()
        while (letter := await self._queue.get()) and not self.ending:
            method = self._endpoints.get(letter[0].method)
            if method and method.mode is Mode.CONCURRENT:
                self._start(self._handle_async(*letter))
            else:
                await self._handle_async(*letter)
            del letter

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle_async(self, call: Call, payload: Payload) -> None:
        try:
            try:
                running = self._invoke(call, payload)
            except NotYet as later:
                await later.args[0]
                running = self._invoke(call, payload)
            self._answer(call, await running)
        except BaseException as error:  # User code: reported to the caller.
            if isinstance(error, asyncio.CancelledError) and self.ending:
                raise
            self._report(call, error)

    async def _supervise(self, failure: MeshFailure) -> None:
        async with self._supervising:
            try:
                if not self.ending:
                    self._judge(failure, await self._adapt(self._ask_supervisor(failure)))
            except BaseException as error:  # User code: it fails the actor.
                self._judge(failure, False, error)


def _leads_to(waiter: Any, task: object) -> bool:
    """Whether a task is `task`, or waits for it, directly or through `gather`. asyncio has no public way to tell."""
    awaited = [getattr(waiter, "_fut_waiter", None), *getattr(waiter, "_children", ())]
    return waiter is task or any(_leads_to(each, task) for each in awaited if each is not None)
