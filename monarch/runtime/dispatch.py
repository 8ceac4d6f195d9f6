"""Running actors: each has a queue, and a thread or event loop that works through it."""

import asyncio
import contextvars
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from monarch.runtime import context
from monarch.runtime.actor import EndpointMethod, Mode, endpoints_of
from monarch.runtime.context import Context, Instance
from monarch.runtime.definitions import Arrival
from monarch.runtime.errors import Raised, format_exception
from monarch.runtime.future import call_in_loop
from monarch.runtime.messages import FAILED, RAISED, RETURNED, Call, Spawn
from monarch.runtime.node import Node
from monarch.runtime.serialize import Payload, dump
from monarch.runtime.shape import Extent, Point

Letter = tuple[Call, Payload]


class _Runner:
    """One actor. `post` and `stop` are called by the receiving thread, and `run` by the actor's own."""

    def __init__(self, node: Node, spawn: Spawn) -> None:
        self.finished = threading.Event()
        self._node = node
        self._spawn = spawn._replace(body=b"")
        self._arguments: Payload | None = node.unpack(spawn.body)
        rank = Point(spawn.position, Extent.of(spawn.dims))
        place = Point(spawn.rank, Extent.of(spawn.whole_dims))
        self._identity = Instance(spawn.actor.rpartition("-")[0], spawn.actor, rank, place, spawn.root)
        self._actor: Any = None
        self._endpoints: dict[str, EndpointMethod[..., Any]] = {}
        self._failure: str | None = None
        self._constructed = threading.Event()

    def run(self) -> None:
        raise NotImplementedError

    def _enqueue(self, letter: Letter | None) -> None:
        raise NotImplementedError

    def post(self, call: Call, payload: Payload) -> None:
        if call.is_control:
            threading.Thread(target=self._control, args=(call, payload), name="monarch-control", daemon=True).start()
        else:
            self._enqueue((call, payload))

    def stop(self) -> None:
        """Finish the messages that are already queued, then end."""
        self._enqueue(None)

    def _construct(self) -> None:
        assert self._arguments is not None
        context.current.set(Context(self._identity, self._spawn.position, self._spawn.dims))
        try:
            # Whoever spawns a class means it as it is now, with the present values of its globals.
            (actor_class, *args), kwargs = self._arguments.load(Arrival(refresh_copies=True))
            self._endpoints = endpoints_of(actor_class)
            self._actor = actor_class(*args, **kwargs)
        except BaseException as error:  # User code: every later call reports it.
            context.current.get().exit(error)
            self._fail(error)
        context.current.get().exit(None)
        self._arguments = None
        self._constructed.set()

    def _control(self, call: Call, payload: Payload) -> None:
        self._constructed.wait()
        self._handle(call, payload)

    def _handle(self, call: Call, payload: Payload) -> None:
        if self._is_able(call):
            try:
                self._answer(call, self._invoke(call, payload))
            except BaseException as error:  # User code: reported to the caller.
                self._report(call, error)

    def _is_able(self, call: Call) -> bool:
        if self._failure is not None:
            self._reply(call, FAILED, dump(self._failure))
        return self._failure is None

    def _invoke(self, call: Call, payload: Payload) -> Any:
        context.current.set(Context(self._identity, call.position, call.dims))
        args, kwargs = payload.load()
        return self._endpoints[call.method].method(self._actor, *args, **kwargs)

    def _answer(self, call: Call, result: Any) -> None:
        context.current.get().exit(None)
        if call.reply_to is not None:
            self._reply(call, RETURNED, dump(result))

    def _report(self, call: Call, error: BaseException) -> None:
        context.current.get().exit(error)
        if isinstance(error, Exception) and call.reply_to is not None:
            self._reply(call, RAISED, dump(Raised.of(error)))
        else:
            self._fail(error)
            self._is_able(call)

    def _reply(self, call: Call, status: int, payload: Payload) -> None:
        if call.reply_to is not None:
            self._node.reply(call.reply_to, call.reply_id, call.position, status, payload)

    def _fail(self, error: BaseException) -> None:
        name = self._identity.name
        self._failure = f"The actor {name} and all its descendants have failed:\n{format_exception(error)}"
        print(self._failure, file=sys.stderr, flush=True)

    def release(self) -> None:
        """Let go of the actor, so that what it holds is finalised."""
        self._actor = None


class _SyncRunner(_Runner):
    def __init__(self, node: Node, spawn: Spawn) -> None:
        super().__init__(node, spawn)
        self._queue: queue.SimpleQueue[Letter | None] = queue.SimpleQueue()

    def _enqueue(self, letter: Letter | None) -> None:
        self._queue.put(letter)

    def run(self) -> None:
        self._construct()
        while letter := self._queue.get():
            self._handle(*letter)
            del letter  # Its arguments must not stay alive until the next message.
        self.finished.set()


class _AsyncRunner(_Runner):
    def __init__(self, node: Node, spawn: Spawn) -> None:
        super().__init__(node, spawn)
        self._loop = asyncio.new_event_loop()
        self._queue: asyncio.Queue[Letter | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    def _enqueue(self, letter: Letter | None) -> None:
        call_in_loop(self._loop, self._queue.put_nowait, letter)

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            asyncio.set_event_loop(self._loop)
            runner.run(self._serve())
        self.finished.set()

    async def _serve(self) -> None:
        self._construct()
        while letter := await self._queue.get():
            method = self._endpoints.get(letter[0].method)
            if method and method.mode is Mode.CONCURRENT:
                task = asyncio.create_task(self._handle_async(*letter))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            else:
                await self._handle_async(*letter)
            del letter

    async def _handle_async(self, call: Call, payload: Payload) -> None:
        if self._is_able(call):
            try:
                self._answer(call, await self._invoke(call, payload))
            except BaseException as error:  # User code: reported to the caller.
                if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                    raise
                self._report(call, error)


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Dispatcher:
    """The actors of one process."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._runners: dict[str, _Runner] = {}
        self._early: dict[str, list[Letter]] = {}
        self._main_thread_jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._main_thread_runner: _Runner | None = None
        node.handlers[Spawn] = self._spawn
        node.handlers[Call] = self._call

    def lend_main_thread(self) -> None:
        """Run the actor that asks for the main thread, if one does. Returns after `stop`."""
        while job := self._main_thread_jobs.get():
            contextvars.Context().run(job)

    def stop(self, timeout: float) -> bool:
        """Give the actors `timeout` seconds to finish their queues. Returns whether the main thread is free."""
        deadline = time.monotonic() + timeout
        runners = list(self._runners.values())
        for runner in runners:
            runner.stop()
        for runner in runners:
            if runner.finished.wait(max(0, deadline - time.monotonic())):
                runner.release()
        self._main_thread_jobs.put(None)
        return self._main_thread_runner is None or self._main_thread_runner.finished.is_set()

    def _spawn(self, spawn: Spawn) -> None:
        if spawn.actor in self._runners:  # Several processes may each spawn an actor with a well-known id.
            self._node.unpack(spawn.body)
            return
        runner = (_AsyncRunner if spawn.is_async else _SyncRunner)(self._node, spawn)
        self._runners[spawn.actor] = runner
        if spawn.on_main_thread:
            if self._main_thread_runner:
                self._main_thread_runner.stop()
            self._main_thread_runner = runner
            self._main_thread_jobs.put(runner.run)
        else:
            threading.Thread(target=runner.run, name=f"monarch-{spawn.actor}", daemon=True).start()
        for letter in self._early.pop(spawn.actor, ()):
            runner.post(*letter)

    def _call(self, call: Call) -> None:
        payload = self._node.unpack(call.body)
        if runner := self._runners.get(call.actor):
            runner.post(call, payload)
        else:
            # A process that was sent the mesh can get its call here before the owner's spawn.
            self._early.setdefault(call.actor, []).append((call, payload))
