"""The actor that owns a notebook's mesh. Kernels and terminals are only front ends that attach to it.

It does one piece of work at a time, a cell or a restart, and answers questions meanwhile. Front ends import
this module to call it, so it leaves importing torch to `start`.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any

from monarch.hosts.client import host_client
from monarch.hosts.proc_mesh import ProcMesh
from monarch.runtime.actor import Actor, concurrent_endpoint, endpoint
from monarch.runtime.errors import ActorError, SupervisionError
from monarch.runtime.future import call_in_loop
from monarch.runtime.liveness import ProcessId
from monarch.runtime.node import local_node
from monarch.runtime.port import Port, open_port
from monarch.runtime.selector import name_ranks
from monarch.runtime.serialize import Payload
from monarch.runtime.shape import Shape
from monarch_kernel import registry
from monarch_kernel.errors import MonarchError
from monarch_kernel.feed import Feed
from monarch_kernel.protocol import (
    Completing,
    Describing,
    Event,
    Failure,
    MeshInfo,
    MeshSpec,
    Notice,
    Origin,
    RankStatus,
    Report,
    Request,
)
lazy from monarch_kernel import crew, foreman, inspection

if TYPE_CHECKING:  # Not lazy: reading the signature of an endpoint would import it.
    from monarch_kernel.rank import Rank

_DEATHS_TOGETHER_SECONDS = 0.05
_HOST_SECONDS = 1.0


class Coordinator(Actor):
    def __init__(self, spec: MeshSpec, token: str) -> None:
        self._spec, self._token = spec, token
        self._feed = Feed(spec.name, range(spec.extent.nelements))
        self._client: ProcessId | None = None
        self._is_kept = False
        self._work: asyncio.Task[Report] | None = None
        self._actors: dict[str, Payload] = {}
        loop = asyncio.get_running_loop()
        self._directory: Port[tuple[str, Payload]] = open_port(
            lambda entry: call_in_loop(loop, lambda: self._actors.update([entry.load()]))
        )
        self._unannounced: list[int] = []
        self._readers = self._label = self._requests = 0
        self._unread: Failure | None = None

    @concurrent_endpoint
    async def start(self, origin: Origin, adopted: tuple[str, ...]) -> None:
        """Start ranks in an environment, or put them on existing procs."""
        self._record(coordinator=ProcessId.of(os.getpid()))
        self._crew = crew.Crew(self._spec, self._feed.take, self._on_death)
        self._foreman = foreman.Foreman(self._crew, self._feed)
        self._inspector = inspection.Inspector(self._crew, self._foreman)
        try:
            await (self._crew.adopt(adopted, origin) if adopted else self._crew.launch(self._crew.all, origin))
        except (ActorError, SupervisionError) as error:
            raise MonarchError(foreman.describe_failed_start(error, self._crew)) from None
        self._record(ranks=self._crew.processes())

    @endpoint
    async def attach(self, front_end: Port[Event], client: ProcessId) -> int:
        """Returns the label of the latest cell."""
        if self._feed.front_end not in (None, front_end):
            self._notify(f"The mesh {self._spec.name} was taken over by process {client.pid}. {self._rejoin()}")
        self._feed.front_end, self._client = front_end, client
        self._record(client=client)
        self._announce_deaths()
        return self._label

    @endpoint
    async def detach(self, front_end: Port[Event]) -> None:
        if self._feed.front_end == front_end:
            self._feed.front_end = self._client = None
            self._record(client=None)

    @endpoint
    async def keep(self) -> None:
        if self._crew.is_adopted:
            raise MonarchError("These processes belong to your kernel, and end with it. Use `%monarch start --keep`.")
        await host_client().keep(local_node().address)
        self._is_kept = True
        self._record(is_kept=True)

    @endpoint
    async def info(self) -> MeshInfo:
        return MeshInfo(self._spec, self._crew.backend, "cuda" if self._crew.uses_gpus else "cpu", self._is_kept)

    @endpoint
    async def procs(self) -> ProcMesh:
        return ProcMesh(Shape.whole(self._spec.extent), self._crew.procs, self._directory)

    @endpoint
    async def actors(self) -> dict[str, Payload]:
        return self._actors

    @concurrent_endpoint
    async def run(self, front_end: Port[Event], request: Request, follower: Port[Event] | None) -> Report | None:
        """Without a follower, the cell runs in the background and this returns at once."""
        self._admit(front_end, self._crew.all if self._is_working() else ())
        self._crew.require_able(request.ranks)
        work = self._begin(request.label, request.ranks, follower, lambda: self._foreman.run(request))
        if follower:
            return await self._outcome(work)
        work.add_done_callback(self._announce_failure)
        return None

    @concurrent_endpoint
    async def follow(self, follower: Port[Event] | None) -> Report:
        if self._work is None:
            raise MonarchError("No cell has run on this mesh. `%%remote --bg` starts one in the background.")
        if follower:
            self._feed.follow(follower)
        return await self._outcome(self._work)

    @endpoint
    async def interrupt(self, front_end: Port[Event]) -> bool:
        """Returns whether there was anything to interrupt."""
        self._admit(front_end, ())
        return self._foreman.interrupt() or self._is_working()

    @concurrent_endpoint
    async def prepare_debugging(self, front_end: Port[Event], follower: Port[Event]) -> list[int]:
        """Returns the ranks to open a post-mortem on, unless some have stopped or could be paused."""
        self._admit(front_end, ())
        self._feed.follow(follower, from_start=False)
        if await self._crew.debugger.sessions.call_one():
            return []
        if self._foreman.running():
            await self._foreman.pause()
            return []
        if suspects := [rank for rank in self._foreman.suspects if rank not in self._crew.dead]:
            return suspects
        raise MonarchError(
            "There is nothing to debug: no rank has stopped, no cell is running, and the last one did not fail. "
            "Put breakpoint() in a %%remote cell."
        )

    @concurrent_endpoint
    async def show_output(self) -> None:
        """Send all that the ranks have printed, ahead of the reply."""
        with contextlib.suppress(TimeoutError):  # A host that is cut off must not hold up the kernel's own cells.
            await asyncio.wait_for(self._crew.drain(), _HOST_SECONDS if self._spec.cluster else None)
        self._feed.flush()

    @endpoint
    async def reach(self, front_end: Port[Event], ranks: Sequence[int]) -> Rank:
        """The shells of idle ranks, for a front end to move variables without passing them through here."""
        self._admit(front_end, ranks)
        self._crew.require_able(ranks)
        return self._crew.on(ranks)

    @concurrent_endpoint
    async def hosts_to_replace(self, front_end: Port[Event], ranks: Sequence[int]) -> tuple[int, ...]:
        """Ahead of a restart: the hosts that the front end has to launch again."""
        self._admit(front_end, ())
        if self._spec.cluster:  # A host that has only just fallen silent either answers this, or is found to be lost.
            await self._crew.drain()
        ranks, cluster, premises = self._foreman.plan_restart(ranks), self._spec.cluster, self._crew.premises
        if not (lost := premises.lost_hosts()) or cluster is None or cluster.launcher.is_divisible:
            return lost
        if len(ranks) < len(self._crew.all):
            raise MonarchError(
                f"Nothing was restarted: a host has been lost, and {cluster.target} cannot replace one alone. Pull "
                "what you need from the other ranks. `%monarch restart` then starts all hosts afresh."
            )
        await self._vacate("restarted")  # Or the new job might wait for this one's nodes.
        return tuple(range(cluster.hosts))

    @concurrent_endpoint
    async def restart(
        self,
        front_end: Port[Event],
        ranks: Sequence[int],
        origin: Origin,
        label: int,
        follower: Port[Event] | None,
    ) -> Report:
        self._admit(front_end, ())
        ranks = self._foreman.plan_restart(ranks)
        if len(ranks) == len(self._crew.all):
            await self._cancel_work()
            self._actors.clear()
        else:
            self._admit(front_end, self._crew.all if self._is_working() else ())
        self._unannounced.clear()
        work = self._begin(label, ranks, follower, lambda: self._foreman.restart(ranks, origin, label))
        report = await self._outcome(work)
        self._record(ranks=self._crew.processes())
        return report

    @concurrent_endpoint
    async def end(self) -> None:
        await self._vacate("the mesh was stopped")
        self._feed.flush()

    @concurrent_endpoint
    async def status(self, may_be_recent: bool = False) -> list[RankStatus]:
        if may_be_recent and not self._is_working() and not self._actors:  # Actors work without telling us.
            return await self._inspector.recent_status(self._requests)
        return await self._inspector.status()

    @concurrent_endpoint
    async def stacks(self) -> str:
        return await self._inspector.stacks()

    @concurrent_endpoint
    async def peek(self, expression: str, ranks: Sequence[int]) -> dict[int, str]:
        return await self._inspector.peek(expression, ranks)

    @concurrent_endpoint
    async def assist(self, question: Completing | Describing, ranks: Sequence[int]) -> Any:
        """The answer of one rank: an idle one, if there is any. None if it has none."""
        running = self._foreman.running()
        living = [rank for rank in ranks if rank not in self._crew.dead]
        for rank in sorted(living, key=lambda rank: (rank in self._crew.stuck, rank in running))[:1]:
            with contextlib.suppress(ActorError, SupervisionError):  # As when a cell changes what is being read.
                return await self._crew.on([rank]).assist.call_one(question)
        return None

    def _admit(self, front_end: Port[Event], ranks: Sequence[int]) -> None:
        """Refuse a front end that is not the attached one, and ranks that are at work."""
        self._requests += 1
        if front_end != self._feed.front_end:
            holder = f"was taken over by process {self._client.pid}" if self._client else "is detached"
            raise MonarchError(f"The mesh {self._spec.name} {holder}. {self._rejoin()}")
        if ranks and self._is_working():
            running = self._foreman.running()
            if not running:
                raise MonarchError(
                    "The mesh is restarting, or recovering from a failure. `%monarch wait` follows that."
                )
            if not set(running).isdisjoint(ranks):
                raise MonarchError(
                    f"A cell is still running on {name_ranks(running)}. `%monarch wait` follows it, "
                    "`%monarch interrupt` stops it, and `%monarch peek EXPR` looks inside."
                )

    def _rejoin(self) -> str:
        return f"To use it here again: %monarch attach {self._spec.name}"

    def _is_working(self) -> bool:
        return self._work is not None and not self._work.done()

    def _begin(
        self,
        label: int,
        ranks: Sequence[int],
        follower: Port[Event] | None,
        work: Callable[[], Coroutine[Any, Any, Report]],
    ) -> asyncio.Task[Report]:
        async def with_output() -> Report:
            try:
                return await work()
            finally:
                self._feed.end()
                self._announce_deaths()

        self._announce_deaths()
        if self._unread:
            self._notify(f"The last background cell had failed:\n{self._unread.report}")
            self._unread = None
        self._label = label
        self._feed.begin(label, ranks, follower)
        self._work = asyncio.create_task(with_output())
        return self._work

    async def _outcome(self, work: asyncio.Task[Report]) -> Report:
        self._readers += 1
        self._unread = None
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            if not work.cancelled():
                raise
            raise MonarchError("The cell did not finish: its mesh was restarted or stopped.") from None
        finally:
            self._readers -= 1

    async def _vacate(self, reason: str) -> None:
        await self._cancel_work()
        await self._crew.stop(self._crew.all, reason)
        await self._crew.premises.let_go(reason)

    async def _cancel_work(self) -> None:
        if self._work and self._work.cancel():
            with contextlib.suppress(asyncio.CancelledError):
                await self._work

    def _on_death(self, rank: int) -> None:
        if not self._foreman.take_death(rank):
            self._unannounced.append(rank)
            asyncio.get_running_loop().call_later(_DEATHS_TOGETHER_SECONDS, self._announce_deaths)

    def _announce_failure(self, work: asyncio.Task[Report]) -> None:
        if not self._readers and not work.cancelled() and not work.exception() and (failure := work.result().failure):
            self._unread = failure
            self._notify(f"The background cell has failed: {failure.summary}\n`%monarch wait` shows the rest.")

    def _announce_deaths(self) -> None:
        dead = [rank for rank in self._unannounced if rank in self._crew.dead and rank in self._crew.identities]
        if dead and self._client and self._client.is_alive():
            self._unannounced.clear()
            self._notify(f"In the mesh {self._spec.name}: {self._inspector.describe_deaths(dead)}")

    def _notify(self, text: str) -> None:
        if self._feed.front_end:
            self._feed.front_end.send(Notice(text))

    def _record(self, **changes: Any) -> None:
        registry.update(self._spec.name, self._token, **changes)
