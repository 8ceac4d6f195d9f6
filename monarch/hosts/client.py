"""A process's dealings with its host agent, which a script or kernel launches when it first needs one."""

import contextlib
import functools
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monarch.hosts import agent_launch
from monarch.logs import catalog
from monarch.logs.listen import Listeners
from monarch.logs.printer import Printer
from monarch.runtime import addresses, calls, messages
from monarch.runtime import future as futures
from monarch.runtime.dispatch import local_dispatcher
from monarch.runtime.future import Future
from monarch.runtime.ipython import interactive_shell
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import VERSION, Additions, Environment, Message, NewLog
from monarch.runtime.node import Node
from monarch.runtime.per_node import PerNode
from monarch.runtime.shape import Extent

STOP_GRACE = 10.0
_EXIT_GRACE = 3.5
_FLUSH_SECONDS = 3.0


class Program(NamedTuple):
    """A script or kernel that has spawned procs of its own."""

    name: str
    address: str
    process: ProcessId
    version: str


def program_name() -> str:
    script = Path(sys.argv[0]).stem if sys.argv else ""
    return f"{script if script.isidentifier() and script[0] != '_' else 'python'}-{os.getpid()}"


def running_programs() -> Iterator[Program]:
    for path in sorted(addresses.runtime_root().glob("host-*/program.json")):
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # It is just ending, or just starting.
            name, address, process, version = json.loads(path.read_text())
            if ProcessId(*process).is_alive():
                yield Program(name, address, ProcessId(*process), version)


class HostClient:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.listeners = Listeners(node)
        self.printer = Printer(self.listeners)
        self.agent_process: ProcessId | None = None
        self._printed: dict[tuple[str, ...], int] = {}
        self._stop_at_exit: set[tuple[str, ...]] = set()
        self._agent = addresses.agent_of(node.address)
        self._launching = threading.Lock()
        self._mesh_numbers = itertools.count(1)
        self._is_closed = False
        local_dispatcher()
        if self._agent is None and (shell := interactive_shell()):
            shell.events.register("post_run_cell", lambda _: self._show_output())
        node.on_close.append(self._close)

    def agent(self) -> str:
        with self._launching:
            if self._agent is None or (self.agent_process and not self.agent_process.is_alive()):
                self._agent = self._launch_agent()
            return self._agent

    def start(
        self,
        procs: Sequence[str],
        environment: Environment | Additions,
        listener_id: int,
        log: NewLog,
        is_service: bool = False,
    ) -> None:
        for agent, own in addresses.by_agent(procs).items():
            request = messages.StartProcs(tuple(own), self._node.address, listener_id, environment, log, is_service)
            self._node.send(agent, request)

    def start_printed(
        self, agents: Sequence[str], extent: Extent, environment: Environment | Additions, name: str | None = None
    ) -> tuple[str, ...]:
        """Start procs whose output this process prints. By default their log is named after this program."""
        number = next(self._mesh_numbers)
        name = name or program_name() + f".{number}" * (number > 1)
        procs = addresses.new_procs(agents, extent.nelements // len(agents))
        listener_id = self._printed[procs] = self.printer.add(len(procs), name)
        self._stop_at_exit.add(procs)
        self._announce()
        log = catalog.new_log(name, dict(extent.dims))
        if addresses.is_remote(self._node.address):  # The home puts it with the user's other logs.
            log = log._replace(folder=Path(log.folder).name)
        self.start(procs, environment, listener_id, log)
        return procs

    def start_service(self, environment: Environment, log: NewLog) -> tuple[str, ...]:
        """Start one proc, which holds a log open. It may be kept, so it is left to the agent to stop it at exit."""
        procs = addresses.new_procs([self.agent()], 1)
        listener_id = self._printed[procs] = self.printer.add(1, Path(log.folder).name)
        self.start(procs, environment, listener_id, log, is_service=True)
        return procs

    def stop(self, procs: tuple[str, ...], reason: str, grace: float = STOP_GRACE) -> Future[None]:
        """Done when the procs have gone and their output has been printed."""
        if self._is_closed:
            return futures.finished(None)
        self._stop_at_exit.discard(procs)
        self._announce()
        for address in procs:
            # Sent from here, so that it follows what this process has already sent them.
            self._node.send(address, messages.Shutdown(grace, reason))
        gone = futures.all_done(_ask_agents(procs, lambda own, *to: messages.StopProcs(own, reason, grace, *to)))
        # If the agent has died instead of answering, so have the procs.
        stopped: Future[None] = futures.pending()

        def finish() -> None:
            self.printer.remove(self._printed.pop(procs, 0), lambda: futures.settle(stopped, lambda: None))

        gone.when_done(finish)
        return stopped

    def keep(self, proc: str) -> Future[None]:
        """Done when a proc no longer ends with its owner."""
        return _ask_agents([proc], lambda _, *to: messages.Keep(proc, *to))[0]

    def listen(self, procs: Sequence[str], listener_id: int, log: NewLog) -> None:
        """Take over the output of procs, numbered as they are given."""
        ranks = {proc: rank for rank, proc in enumerate(procs)}
        for agent, own in addresses.by_agent(procs).items():
            own_ranks = tuple(ranks[proc] for proc in own)
            self._node.send(agent, messages.Listen(tuple(own), own_ranks, self._node.address, listener_id, log))

    def drain(self, procs: Sequence[str], ends_cell: bool = False) -> Future[None]:
        """Done when all that the procs have written so far has been passed to its listener, or they have ended."""
        return futures.all_done(_ask_agents(procs, lambda own, *to: messages.Drain(own, ends_cell, *to)))

    def measure(self, procs: Sequence[str]) -> list[Future[dict[str, tuple[float, int]]]]:
        """From each host: the CPU percentage and the memory of its procs."""
        return _ask_agents(procs, messages.Measure)

    def dump_stacks(self, procs: Sequence[str]) -> list[Future[dict[str, str]]]:
        """From each host: what its procs dump on a signal."""
        return _ask_agents(procs, messages.DumpStacks)

    def set_printing(
        self, procs: tuple[str, ...], ranks: Sequence[int], is_streamed: bool, window: float | None
    ) -> Future[None]:
        """What the ranks wrote before this is printed as before, and what they write after it in the new way."""
        if procs not in self._printed and (window or not is_streamed):
            raise ValueError(
                "Only the process that spawned a mesh, and so prints its output, can hide or summarise it."
            )
        applied: Future[None] = futures.pending()

        def apply() -> None:
            self.printer.configure(self._printed.get(procs, 0), ranks, is_streamed, window)
            self.printer.soon(lambda: futures.settle(applied, lambda: None))

        self.drain(procs).when_done(apply)
        return applied

    def _show_output(self) -> None:
        """After a cell. Output that came any later would land in the next cell, or in none."""
        if meshes := list(self._stop_at_exit):
            with contextlib.suppress(TimeoutError, KeyboardInterrupt):
                for drained in [self.drain(procs) for procs in meshes]:
                    drained.exception(_FLUSH_SECONDS)
                self.printer.flush()

    def _announce(self) -> None:
        """Let `monarch debug` find this program, for as long as it has procs."""
        if self._agent and self.agent_process:
            path = Path(self._agent).with_name("program.json")
            program = Program(program_name(), self._node.address, ProcessId.of(os.getpid()), VERSION)
            with contextlib.suppress(OSError):  # The folder goes with the agent, and a full disk must not stop a stop.
                if self._stop_at_exit:
                    path.write_text(json.dumps(program))
                else:
                    path.unlink()

    def _launch_agent(self) -> str:
        if self._agent:
            agent_launch.clear_up_after(self._agent)
        address, self.agent_process = agent_launch.launch(self._node.address)
        self._node.watch_process(address, self.agent_process)
        self._node.send(address, messages.Claim(self._node.address))
        return address

    def _close(self) -> None:
        if self._agent and self.agent_process:
            for stopping in [
                self.stop(procs, "its owner has ended", _EXIT_GRACE) for procs in list(self._stop_at_exit)
            ]:
                with contextlib.suppress(TimeoutError):
                    stopping.get(STOP_GRACE)
            self._node.send(self._agent, messages.Leave())
        self._is_closed = True
        self.printer.close()


def _ask_agents(procs: Sequence[str], make: Callable[[tuple[str, ...], str, int], Message]) -> list[Future[Any]]:
    """`make` takes one agent's procs, and the address and id for its reply."""
    return [
        calls.ask_agent(agent, functools.partial(make, tuple(own))) for agent, own in addresses.by_agent(procs).items()
    ]


host_client = PerNode(HostClient)
