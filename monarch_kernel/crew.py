"""The coordinator's ranks: starting and replacing their processes, and knowing the state of each."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from monarch.collectives import ledger, store
from monarch.collectives.ledger import Ledger
from monarch.debugger.client import controller_at
from monarch.hosts.client import host_client
from monarch.logs.format import DISPLAY, Chunk
from monarch.runtime import actor_mesh, addresses
from monarch.runtime.errors import SupervisionError
from monarch.runtime.future import Future, call_in_loop
from monarch.runtime.liveness import ProcessId
from monarch.runtime.messages import Environment, Output
from monarch.runtime.node import Sink, local_node
from monarch.runtime.selector import label_of, name_ranks
from monarch.runtime.shape import Shape
from monarch_kernel import frames
from monarch_kernel.errors import MonarchError
from monarch_kernel.modules import Versions
from monarch_kernel.protocol import Frame, MeshSpec, Probe
from monarch_kernel.rank import DUMP_SIGNAL, Identity, Rank, dump_path

T = TypeVar("T")

_ANSWER_SECONDS = 0.5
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
        self.backend, self.uses_gpus = _choose_backend(spec.backend, len(self.all))
        self.procs: tuple[str, ...] = ()
        self.is_adopted = False
        self.epoch = 0
        """Counts the times that the process groups have been connected."""
        self.identities: dict[int, Identity] = {}
        self.ledgers: dict[int, Ledger] = {}
        self.last_stacks: dict[int, tuple[Frame, ...]] = {}
        self.last_output: dict[int, str] = {}
        self.modules = Versions()
        self.dead: dict[int, str] = {}
        """How each dead rank ended."""
        self.stuck: dict[int, int] = {}
        """The ranks that did not stop, with the run that they are still in."""
        self._on_output, self._on_death = on_output, on_death
        self._leaving: set[str] = set()
        self._actor_id = actor_mesh.new_actor_id("cell")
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

    def processes(self) -> list[ProcessId]:
        found = []
        for rank in () if self.is_adopted else self.living:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(ProcessId.of(self.identities[rank].pid))
        return found

    async def adopt(self, procs: tuple[str, ...]) -> None:
        self.procs, self.is_adopted = procs, True
        self._host.listen(procs, self._listener, self.spec.log)
        await self._set_up(self.all)

    async def launch(self, ranks: Sequence[int], environment: Environment) -> None:
        """Start processes for these ranks, in place of any that they have."""
        if self.procs:
            await self.stop(ranks, "restarted")
            self.procs = tuple(addresses.successor(proc) if at in ranks else proc for at, proc in enumerate(self.procs))
        else:
            self.procs = addresses.new_procs(self._host.agent(), len(self.all))
        self._host.start(tuple(self.procs[rank] for rank in ranks), environment, self._listener, self.spec.log)
        await self._set_up(ranks)

    async def stop(self, ranks: Sequence[int], reason: str) -> None:
        procs = tuple(self.procs[rank] for rank in ranks)
        self._leaving.update(procs)
        if not self.is_adopted:
            await self._host.stop(procs, reason, grace=2.0 if self.stuck else 6.0).as_asyncio()
        for proc in procs:
            Path(dump_path(proc)).unlink(missing_ok=True)
        if not self.is_adopted:
            self._leaving.difference_update(procs)
            self.dead.update(dict.fromkeys(ranks, f"was stopped ({reason})"))

    async def drain(self, ends_cell: bool = False) -> None:
        """Take in all that the ranks have written so far."""
        # A plain await returns at once if the reply is in, ahead of output that is still queued on the loop.
        with contextlib.suppress(SupervisionError):
            await self._host.drain(self.procs, ends_cell).as_asyncio()

    def release(self, reason: str, close: bool = False) -> None:
        if self.living:
            self.on(self.living).release.call_each(reason, self.epoch, close)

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
            raise MonarchError(f"Nothing was done: {name_ranks(dead)} {self.dead[dead[0]]}. {advice}")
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

    async def probe(self, ranks: Sequence[int]) -> dict[int, Probe]:
        """From the ranks that answer in time. One whose native code holds the GIL does not."""
        answers = await answers_within(ranks, self.on(ranks).probe.call_each(), _ANSWER_SECONDS) if ranks else {}
        return {rank: answer.get() for rank, answer in answers.items() if not answer.exception()}

    async def find_doomed(self, finished: Collection[int], after_failure: bool) -> str | None:
        """Threads and actors may have issued more since a rank finished, so it is asked again before any alarm."""
        if not ledger.find_doomed(self.ledgers, finished, after_failure):
            return None
        probes = await self.probe([rank for rank in finished if rank not in self.dead and rank not in self.stuck])
        self.ledgers.update({rank: probe.ledger for rank, probe in probes.items()})
        return ledger.find_doomed(self.ledgers, finished, after_failure)

    async def stacks(self, ranks: Sequence[int], probes: dict[int, Probe]) -> dict[int, tuple[Frame, ...]]:
        """From the probes, and through a signal from the ranks that did not answer those."""
        stacks = {rank: probe.stack for rank, probe in probes.items()}
        silent = [rank for rank in ranks if rank not in stacks and rank not in self.dead]
        for rank in silent:
            with contextlib.suppress(OSError):
                os.truncate(dump_path(self.procs[rank]), 0)
                os.kill(self.identities[rank].pid, DUMP_SIGNAL)
        if silent:
            await asyncio.sleep(0.2)
        for rank in silent:
            stacks[rank] = self._take_dumped_stack(rank)
        return stacks

    async def _set_up(self, ranks: Sequence[int]) -> None:
        self._views.clear()
        self.epoch += 1
        self.modules.forget(ranks)
        is_whole = len(ranks) == len(self.all)
        if is_whole:
            self._store = store.serve()
        for rank in ranks:
            for known in (self.dead, self.stuck, self.last_stacks, self.last_output):
                known.pop(rank, None)
            self.ledgers[rank] = Ledger()
        arguments = (self.spec.extent, self._store.port, self.uses_gpus, self.spec.threads)
        shape = Shape.whole(self.spec.extent).take(ranks)
        actor_mesh.spawn(
            self._actor_id, Rank, (arguments, {}), shape, self.procs, on_main_thread=True, root=local_node().address
        )
        identities = await self.on(ranks).set_up.call(tuple(ranks), self.epoch)
        self.identities.update(zip(ranks, identities.values(), strict=True))
        if is_whole:
            self.ledgers = dict(enumerate((await self.on(ranks).join.call(self.backend)).values()))

    def _take_dumped_stack(self, rank: int) -> tuple[Frame, ...]:
        with contextlib.suppress(FileNotFoundError, KeyError):
            path = Path(dump_path(self.procs[rank]))
            dump = path.read_text()
            os.truncate(path, 0)
            return frames.parse_dump(dump, self.identities[rank].main_thread)
        return ()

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
                self.last_stacks[rank] = self._take_dumped_stack(rank) or self.last_stacks.get(rank, ())
                self._on_death(rank)


async def answers_within(ranks: Sequence[int], futures: Sequence[Future[T]], seconds: float) -> dict[int, Future[T]]:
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


def _choose_backend(asked: str, ranks: int) -> tuple[str, bool]:
    """The backend, and whether each rank gets a GPU."""
    gpus = torch.cuda.device_count() if asked != "gloo" else 0
    has_nccl = gpus >= ranks and dist.is_nccl_available()
    if asked == "nccl" and not has_nccl:
        lack = f"there are {gpus} for {ranks} ranks" if gpus < ranks else "this build of torch has no NCCL"
        raise MonarchError(f"NCCL needs a GPU for each rank, but {lack}. Start fewer ranks, or use --backend gloo.")
    backend = ("nccl" if has_nccl else "gloo") if asked == "auto" else asked
    return backend, backend != "gloo" and gpus >= ranks
