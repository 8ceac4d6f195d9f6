"""The actors of one process, and the way of each message to its actor."""

import contextvars
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable

from monarch.runtime import faults
from monarch.runtime.errors import Raised
from monarch.runtime.messages import RAISED, RETURNED, Call, Ping, SetUp, Spawn, Stop
from monarch.runtime.node import Node, Sink
from monarch.runtime.per_node import PerNode
from monarch.runtime.runner import CLEANUP_SECONDS, Remains, Runner
from monarch.runtime.runners import AsyncRunner, SyncRunner
from monarch.runtime.serialize import Payload, dump

SETUP_NAME = "<setup>"
"""The name of the actor that runs a `setup` callback, and for which all others wait."""

_OWN_ACTOR_SECONDS = 0.5


class _Group:
    """This process as a proc, or all the procs of a mesh that lives inside it."""

    def __init__(self) -> None:
        self.runners: set[Runner] = set()
        self.setups_left = 0
        self.is_set_up = threading.Event()
        self.is_set_up.set()
        self.held: list[Callable[[], None]] = []
        self.setup_error: Payload | None = None
        self.stop_reason: str | None = None


class Dispatcher(Sink):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._runners: dict[tuple[str, int], Runner] = {}
        self._remains: dict[tuple[str, int], Remains] = {}
        self._groups: dict[str, _Group] = {"": _Group()}
        self._early: dict[tuple[str, int], list[Callable[[], None]]] = {}
        self._main_thread_jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._main_thread_runner: Runner | None = None
        node.handlers |= {Spawn: self._spawn, Call: self._call, Stop: self._stop, Ping: self._ping, SetUp: self._set_up}
        node.add_sink(self)
        local_dispatcher.made[node] = self

    def await_setup(self, group: str, count: int) -> None:
        """Start no actor on a group until that many `setup` callbacks have run."""
        waiting = self._group(group)
        waiting.setups_left = count
        waiting.is_set_up.clear()

    def has_ended(self, mesh_id: str, rank: int) -> str | None:
        """The report, if an actor of this process has stopped or failed."""
        runner = self._runners.get((mesh_id, rank))
        ending = runner.ending if runner else self._remains.get((mesh_id, rank))
        return ending.report if ending else None

    def lend_main_thread(self) -> None:
        """Run the actor that asks for the main thread, if one does. Returns after `free_main_thread`."""
        while job := self._main_thread_jobs.get():
            contextvars.Context().run(job)

    def free_main_thread(self) -> bool:
        """Returns whether it is free now."""
        self._main_thread_jobs.put(None)
        return self._main_thread_runner is None or self._main_thread_runner.finished.is_set()

    def stop(self, groups: Iterable[str] | None, reason: str, for_queues: float, for_cleanup: float) -> None:
        """End the actors of some groups, or all. They get one time to finish their queues, and one to clean up."""
        deadline = time.monotonic() + for_queues
        chosen = [self._group(name) for name in (list(self._groups) if groups is None else groups)]
        for group in chosen:
            group.is_set_up.wait(max(0, deadline - time.monotonic()))
            group.stop_reason = reason
        runners = [runner for group in chosen for runner in group.runners.copy()]
        for runner in runners:
            runner.drain(reason)
        late = [runner for runner in runners if not runner.finished.wait(max(0, deadline - time.monotonic()))]
        for runner in late:
            runner.stop(reason)
            runner.interrupt()
        deadline += for_cleanup
        for runner in late:
            if runner.has_cleanup:
                runner.finished.wait(max(0, deadline - time.monotonic()))

    def proc_ended(self, address: str, reason: str) -> None:
        for group in list(self._groups.values()):
            for runner in group.runners:
                if runner.spawn.owner and runner.spawn.owner[0] == address:
                    runner.stop("its owner has ended")

    def _group(self, name: str) -> _Group:
        return self._groups.get(name) or self._groups.setdefault(name, _Group())

    def _spawn(self, spawn: Spawn) -> None:
        key, group = (spawn.mesh_id, spawn.rank), self._group(spawn.group)
        if group.setups_left and not spawn.mesh_id.startswith(SETUP_NAME):
            group.held.append(functools.partial(self._spawn, spawn))
            return
        # Several processes may each spawn an actor with a well-known id.
        if key in self._runners or key in self._remains:
            self._node.unpack(spawn.body)
            return
        runner = self._runners[key] = (AsyncRunner if spawn.is_async else SyncRunner)(self._node, spawn)
        self._forget_ended()
        group.runners = {runner, *group.runners}
        self._admit(runner, group)
        if spawn.on_main_thread:
            if self._main_thread_runner:
                self._main_thread_runner.drain("another actor took the main thread")
            self._main_thread_runner = runner
            self._main_thread_jobs.put(runner.run)
        else:
            threading.Thread(target=runner.run, name=f"monarch-{spawn.mesh_id}", daemon=True).start()
        for deliver in self._early.pop(key, ()):
            deliver()

    def _forget_ended(self) -> None:
        for key, runner in [(key, each) for key, each in self._runners.items() if each.finished.is_set()]:
            self._remains[key] = runner.remains()
            del self._runners[key]
            group = self._group(runner.spawn.group)
            group.runners = group.runners - {runner}

    def _admit(self, runner: Runner, group: _Group) -> None:
        owner = runner.spawn.owner
        if owner:
            self._node.watch(owner[0])
        if group.stop_reason is not None:
            runner.stop(group.stop_reason)
        elif owner and owner[0] in self._node.ended:
            runner.stop("its owner has ended")
        elif group.setup_error and not group.setups_left:  # The other setups of its group are still awaited.
            raised: Raised = group.setup_error.load()
            runner.fail(None, f"The setup callback of its proc raised:\n{raised.report}")
        runner.was_refused = runner.ending is not None

    def _call(self, call: Call) -> None:
        if runner := self._runners.get(call[:2]):
            runner.post(call, self._node.unpack(call.body))
        elif remains := self._remains.get(call[:2]):
            self._node.unpack(call.body)  # Its sender waits for the shared memory.
            remains.refuse(self._node, call)
        else:
            # Its spawn waits for the setup, or a process that was sent the mesh got here before the owner. The call is
            # not unpacked yet, as a tensor in it would import torch ahead of the setup.
            self._early.setdefault(call[:2], []).append(functools.partial(self._call, call))

    def _stop(self, stop: Stop) -> None:
        if runner := self._runners.get(stop[:2]):
            runner.stop(stop.reason)
        elif stop[:2] not in self._remains:
            self._early.setdefault(stop[:2], []).append(functools.partial(self._stop, stop))

    def _ping(self, ping: Ping) -> None:
        group = self._group(ping.group)
        if group.setups_left:
            group.held.append(functools.partial(self._ping, ping))
        else:
            outcome = (RAISED, group.setup_error) if group.setup_error else (RETURNED, dump(None))
            self._node.reply(ping.reply_to, ping.reply_id, ping.position, *outcome)

    def _set_up(self, message: SetUp) -> None:
        group = self._group(message.group)
        group.setups_left -= 1
        if message.error is not None:
            group.setup_error = self._node.unpack(message.error)
        if not group.setups_left:
            held, group.held = group.held, []
            for handle in held:
                handle()
            group.is_set_up.set()


def _create_for_program(node: Node) -> Dispatcher:
    faults.prepare_interrupt()
    dispatcher = Dispatcher(node)
    stop = functools.partial(dispatcher.stop, None, "the program has ended", _OWN_ACTOR_SECONDS, CLEANUP_SECONDS)
    node.on_close[:0] = [faults.settle_at_exit, stop]
    return dispatcher


local_dispatcher = PerNode(_create_for_program)
"""A proc has one from its start. A script or kernel gets one on first use, since it can hold actors too."""
