"""The coordinator's ranks: starting and replacing their processes, and knowing the state of each."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence

import psutil

from monarch.collectives import ledger
from monarch.collectives.ledger import Ledger
from monarch.debugger.client import controller_at
from monarch.debugger.protocol import CELL_ACTOR
from monarch.hosts.client import host_client
from monarch.logs.format import DISPLAY, Chunk
from monarch.runtime import actor_mesh, addresses
from monarch.runtime.future import Future, call_in_loop
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import Output
from monarch.runtime.node import Sink, local_node
from monarch.runtime.selector import label_of, name_ranks, say_of_ranks
from monarch.runtime.shape import Shape
from monarch_kernel import frames
from monarch_kernel.cell_texts import CellTexts
from monarch_kernel.errors import MonarchError
from monarch_kernel.modules import Versions
from monarch_kernel.premises import Premises
from monarch_kernel.protocol import Frame, MeshSpec, Origin, Probe
from monarch_kernel.rank import Identity, Rank

_ANSWER_SECONDS = 0.5
_AGENT_SECONDS = 5.0
_LAST_OUTPUT_SIZE = 1500


class _Deaths(Sink):
    def __init__(self, tell: Callable[[str, str], None]) -> None:
        self._loop, self._tell = asyncio.get_running_loop(), tell

    def proc_ended(self, address: str, reason: str) -> None:
        call_in_loop(self._loop, self._tell, address, reason)


class Crew:
    def __init__(
        self,
        spec: MeshSpec,
        on_output: Callable[[Output], None],
        on_death: Callable[[int], None],
    ) -> None:
        self.spec = spec
        self.all = tuple(range(spec.extent.nelements))
        self.premises = Premises(spec)
        self.backend, self.uses_gpus = spec.backend, False
        self.procs: tuple[str, ...] = ()
        self.is_adopted = False
        self.epoch = 0
        """Counts the times that the process groups have been connected."""
        self.identities: dict[int, Identity] = {}
        self.ledgers: dict[int, Ledger] = {}
        self.last_stacks: dict[int, tuple[Frame, ...]] = {}
        self.last_output: dict[int, str] = {}
        self.modules = Versions()
        self.texts = CellTexts()
        self.dead: dict[int, str] = {}
        """How each dead rank ended."""
        self.stuck: dict[int, int] = {}
        """The ranks that did not stop, with the run that they are still in."""
        self._on_output, self._on_death = on_output, on_death
        self._leaving: set[str] = set()
        self._actor_id = actor_mesh.new_actor_id(CELL_ACTOR)
        self._views: dict[tuple[int, ...], Rank] = {}
        self._host = host_client()
        loop = asyncio.get_running_loop()
        self._listener = self._host.listeners.add(lambda output: call_in_loop(loop, self._take_output, output))
        self.debugger = controller_at(local_node().address)
        local_node().add_sink(_Deaths(self._proc_ended))

    def on(self, ranks: Iterable[int]) -> Rank:
        key = tuple(ranks)
        if key not in self._views:
            if len(self._views) > 64:
                self._views.clear()
            shape = Shape.whole(self.spec.extent).take(key)
            self._views[key] = actor_mesh.reference(self._actor_id, Rank, shape, self.procs)
        return self._views[key]

    @property
    def living(self) -> list[int]:
        return [rank for rank in self.all if rank not in self.dead]

    @property
    def has_nccl(self) -> bool:
        return any(each.has_nccl for each in self.ledgers.values())

    @property
    def _per_host(self) -> int:
        return len(self.all) // len(self.premises.agents)

    def processes(self) -> list[ProcessId]:
        found = []
        for rank in () if self.is_adopted or self.spec.cluster else self.living:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(ProcessId.of(self.identities[rank].pid))
        return found

    async def adopt(self, procs: tuple[str, ...], origin: Origin) -> None:
        self.procs, self.is_adopted = procs, True
        self.premises.adopt(procs, origin)
        self._host.listen(procs, self._listener, self.spec.log)
        await self._set_up(self.all)

    async def launch(self, ranks: Sequence[int], origin: Origin) -> None:
        """Start processes for these ranks, in place of any that they have."""
        self.premises.take(origin)
        agents, per_host = self.premises.agents, self._per_host
        if self.procs:
            await self.stop(ranks, "restarted")
            self.procs = tuple(
                addresses.successor(proc, agents[rank // per_host]) if rank in ranks else proc
                for rank, proc in enumerate(self.procs)
            )
        else:
            self.procs = addresses.new_procs(agents, per_host)
        self._host.start([self.procs[rank] for rank in ranks], origin.environment, self._listener, self.spec.log)
        await self._set_up(ranks)

    async def stop(self, ranks: Sequence[int], reason: str) -> None:
        procs = tuple(self.procs[rank] for rank in ranks)
        self._leaving.update(procs)
        if not self.is_adopted:
            await self._host.stop(procs, reason, grace=2.0 if self.stuck else 6.0).as_asyncio()
            self._leaving.difference_update(procs)
            self.dead.update(dict.fromkeys(ranks, f"was stopped ({reason})"))

    async def drain(self, ends_cell: bool = False) -> None:
        """Take in all that the ranks have written so far."""
        # A plain await returns at once if the reply is in, ahead of output that is still queued on the loop.
        await self._host.drain(self.procs, ends_cell).as_asyncio()

    async def measure(self) -> dict[int, tuple[float, int]]:
        """The CPU percentage and the memory of the living ranks."""
        return await self._from_agents(self._host.measure, self.living, _AGENT_SECONDS)

    def release(self, reason: str, close: bool = False, spared: Collection[str] = ()) -> list[Future[None]]:
        return self.on(self.living).release.call_each(reason, self.epoch, close, spared) if self.living else []

    def require_able(self, ranks: Collection[int]) -> None:
        """Refuse work for ranks that cannot take it."""
        if not self.dead and not self.stuck:
            return
        unable = self.dead.keys() | self.stuck.keys()
        others = [rank for rank in self.all if rank not in unable]
        advice = self.restart_advice() + (
            f" The others still answer to `--ranks {label_of(others)}`." if others else ""
        )
        if dead := [rank for rank in ranks if rank in self.dead]:
            alike = [rank for rank in dead if self.dead[rank] == self.dead[dead[0]]]
            rest = [say_of_ranks(other, "was lost too")] if (other := sorted({*dead} - {*alike})) else []
            said = ", and ".join([say_of_ranks(alike, self.dead[dead[0]]), *rest])
            raise MonarchError(f"Nothing was done: {said}. {advice}")
        if stuck := [rank for rank in ranks if rank in self.stuck]:
            raise MonarchError(
                f"Nothing was done: {name_ranks(stuck)} did not stop, and an earlier cell is still running there "
                f"(see `%monarch stacks`). {advice}"
            )

    def restart_advice(self, also: Collection[int] = ()) -> str:
        if self.is_adopted:
            return "These processes are your own: spawn new ones, and `%monarch use` those."
        unable = {*self.dead, *self.stuck, *also}
        option = "" if len(unable) == len(self.all) else f" --ranks {label_of(unable)}"
        return f"To replace {'it' if len(unable) == 1 else 'them'}: `%monarch restart{option}`."

    async def probe(self, ranks: Sequence[int], measures_gpu: bool = False) -> dict[int, Probe]:
        """From the ranks that answer in time. One whose native code holds the GIL does not."""
        answers = (
            await answers_within(ranks, self.on(ranks).probe.call_each(measures_gpu), _ANSWER_SECONDS) if ranks else {}
        )
        return {rank: answer.get() for rank, answer in answers.items() if not answer.exception()}

    async def find_doomed(self, finished: Collection[int], after_failure: bool) -> str | None:
        """Threads and actors may have issued more since a rank finished, so it is asked again before any alarm."""
        if not ledger.find_doomed(self.ledgers, finished, after_failure):
            return None
        await self._refresh_ledgers([rank for rank in finished if rank not in self.dead and rank not in self.stuck])
        return ledger.find_doomed(self.ledgers, finished, after_failure)

    async def left_to_threads(self, is_uneven: bool = False) -> set[str]:
        """The groups for a recovery to spare."""
        if self.dead or self.stuck or not ledger.threaded_groups(self.ledgers):
            return set()
        await self._refresh_ledgers(self.all)
        return ledger.left_to_threads(self.ledgers, is_uneven)

    async def _refresh_ledgers(self, ranks: Sequence[int]) -> None:
        probes = await self.probe(ranks)
        self.ledgers.update({rank: probe.ledger for rank, probe in probes.items()})

    async def stacks(self, ranks: Sequence[int], probes: dict[int, Probe]) -> dict[int, tuple[Frame, ...]]:
        """From the probes, and through a signal from the ranks that did not answer those."""
        stacks = {rank: probe.stack for rank, probe in probes.items()}
        silent = [rank for rank in ranks if rank not in stacks and rank not in self.dead]
        dumps = await self._from_agents(self._host.dump_stacks, silent, 2 * _ANSWER_SECONDS)
        return stacks | {rank: self._parse_dump(rank, dumps.get(rank, "")) for rank in silent}

    async def _from_agents[T](
        self, ask: Callable[[Sequence[str]], list[Future[dict[str, T]]]], ranks: Sequence[int], seconds: float
    ) -> dict[int, T]:
        """A host that is cut off must not hold up the others' answers."""
        by_proc = {self.procs[rank]: rank for rank in ranks}
        asked = ask(list(by_proc))
        answers = (await answers_within(range(len(asked)), asked, seconds)).values()
        return {
            by_proc[proc]: each for answer in answers if not answer.exception() for proc, each in answer.get().items()
        }

    async def _set_up(self, ranks: Sequence[int]) -> None:
        self._views.clear()
        self.epoch += 1
        self.modules.forget(ranks)
        self.texts.keep_only((), ranks)
        is_whole = len(ranks) == len(self.all)
        if not self.identities:
            self.backend, self.uses_gpus = await self.premises.choose_backend(self._per_host)
        has_moved = await self.premises.serve_store(anew=is_whole)
        if not self.is_adopted:
            await self.premises.copy_modules()
        for rank in ranks:
            for known in (self.dead, self.stuck, self.last_stacks, self.last_output):
                known.pop(rank, None)
            self.ledgers[rank] = Ledger()
        threads = None if self.spec.cluster else self.spec.threads
        arguments = (self.spec.extent, self._per_host, self.uses_gpus, threads)
        shape = Shape.whole(self.spec.extent).take(ranks)
        actor_mesh.spawn(
            self._actor_id, Rank, (arguments, {}), shape, self.procs, on_main_thread=True, root=local_node().address
        )
        stores = self.premises.stores, self.premises.store_at
        identities = await self.on(ranks).set_up.call(tuple(ranks), self.epoch, *stores)
        self.identities.update(zip(ranks, identities.values(), strict=True))
        if is_whole:
            self.ledgers = dict(enumerate((await self.on(ranks).join.call(self.backend)).values()))
        elif has_moved:
            await self.on(rank for rank in self.all if rank not in ranks).move_store.call(*stores)

    def _parse_dump(self, rank: int, dump: str) -> tuple[Frame, ...]:
        return frames.parse_dump(dump, self.identities[rank].main_thread) if rank in self.identities else ()

    def _take_output(self, output: Output) -> None:
        for chunk in map(Chunk._make, output.chunks):
            if chunk.stream != DISPLAY:
                text = self.last_output.get(chunk.rank, "") + chunk.text[-_LAST_OUTPUT_SIZE:]
                self.last_output[chunk.rank] = text[-_LAST_OUTPUT_SIZE:]
        self._on_output(output)
        self._host.listeners.acknowledge(output)

    def _proc_ended(self, address: str, reason: str) -> None:
        if address in self.procs and address not in self._leaving:
            rank = self.procs.index(address)
            if rank not in self.dead:
                self.dead[rank] = reason
                self.stuck.pop(rank, None)
                dump = local_node().last_stacks.pop(address, "")
                self.last_stacks[rank] = self._parse_dump(rank, dump) or self.last_stacks.get(rank, ())
                self._on_death(rank)


async def answers_within[T](ranks: Sequence[int], futures: Sequence[Future[T]], seconds: float) -> dict[int, Future[T]]:
    """The futures that are done within the time, by rank."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    for future in futures:
        future.when_done(lambda: call_in_loop(loop, changed.set))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not all(future.done() for future in futures):
                await changed.wait()
                changed.clear()
    return {rank: future for rank, future in zip(ranks, futures, strict=True) if future.done()}
