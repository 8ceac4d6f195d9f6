"""A mesh of ranks that run cells: the Python API under the magics."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monarch.debugger.protocol import Order
from monarch.hosts.client import host_client
from monarch.hosts.proc_mesh import ProcMesh
from monarch.logs import catalog, query
from monarch.logs.terminal import write
from monarch.runtime import actor_mesh, addresses, definitions, selector
from monarch.runtime.definitions import Arrival
from monarch.runtime.errors import ActorError, SupervisionError, group_ranks
from monarch.runtime.future import Future
from monarch.runtime.selector import name_ranks
from monarch.runtime.shape import Extent, Shape
from monarch.runtime.value_mesh import ValueMesh
from monarch_kernel import logs, modules, placement, registry, screen, transfer
from monarch_kernel.errors import MonarchError, RemoteError, interruption
from monarch_kernel.link import Link
from monarch_kernel.protocol import Completing, Describing, MeshInfo, RankStatus, Report, Request, Suggestion
from monarch_kernel.selection import Ranks, select

_EDITOR_SECONDS = 1.0
_TOO_BUSY = "The rank did not answer in time: it is busy in native code, or the value is slow to show."
_RANK_NAMES = {"rank", "world_size", "local_rank", "coords", "device"}


class Mesh:
    """Get one from `monarch_kernel.start`, `current`, `use` or `attach`.

    A failed cell raises `RemoteError`, an interrupted one `KeyboardInterrupt`, and a refusal `MonarchError`.
    """

    def __init__(self, link: Link, adopted: ProcMesh | None = None) -> None:
        self._link, self._coordinator = link, link.coordinator
        self.adopted = adopted
        """The user's own procs, if the ranks were put on those."""
        self.is_closed = False
        self.may_have_actors = adopted is not None
        self._spec = self.info().spec

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def extent(self) -> Extent:
        return self._spec.extent

    @property
    def has_ended(self) -> bool:
        return self.is_closed or self._link.has_ended

    @property
    def procs(self) -> ProcMesh:
        """The processes that run the cells. Actors can be spawned on them. Read it again after a restart."""
        self.may_have_actors = True
        return self._link.answer(self._coordinator.procs.call_one())

    @property
    def actors(self) -> dict[str, Any]:
        """The actors that were spawned on `procs`, by name, whichever kernel spawned them."""
        self.may_have_actors = True
        return {name: mesh.load() for name, mesh in self._link.answer(self._coordinator.actors.call_one()).items()}

    @property
    def log(self) -> catalog.Log:
        return catalog.describe(self.log_folder, self._spec.log.description)

    @property
    def log_folder(self) -> Path:
        return Path(self._spec.log.folder)

    def close_if_lost(self) -> bool:
        """Returns whether it was."""
        if not self._link.is_answering():
            self._close()
        return self.is_closed

    def info(self) -> MeshInfo:
        return self._link.answer(self._coordinator.info.call_one())

    def run(
        self,
        code: str,
        *,
        ranks: Ranks = None,
        out: bool = False,
        timeout: float | None = None,
        background: bool = False,
        setup: bool = False,
        token: str | None = None,
    ) -> Any:
        """Run a cell, showing its output and its last expression.

        With `out`, that expression is returned instead, as `pull` would give it. A `setup` cell is run again on
        every rank that is replaced. Classes that cells with the same `token` define count as the same class.
        """
        if out and background:
            raise MonarchError("A background cell has no value yet. Assign it on the ranks, and pull it later.")
        if timeout is not None and not 0 < timeout < math.inf:
            raise MonarchError(f"A timeout must be a positive number of seconds, not {timeout}.")
        chosen, is_single = self._select(ranks)
        link, source = self._link, code.replace("\r\n", "\n")
        request = Request(source, chosen, token or addresses.token(), link.label_cell(), out, timeout, setup)
        if background:
            link.answer(self._coordinator.run.call_one(link.port, request, None))
            return None
        self._follow(request)
        return next(iter(self._fetch(None, chosen, is_single).values())) if out else None

    def wait(self) -> None:
        """Show the output of the latest cell from its start, and follow it to its end."""
        self._conclude(self._link.follow(self._coordinator.follow.call_one, stop_interrupts=False))

    def interrupt(self) -> str | None:
        """Stop a background cell and wait for that. Returns the report of where it was, or None if idle."""
        if not self._link.answer(self._coordinator.interrupt.call_one(self._link.port)):
            return None
        failure = self._link.answer(self._coordinator.follow.call_one(None)).failure
        return failure.report if failure else "The cell has finished."

    def debug(self) -> None:
        """Open the debugger: on ranks that have stopped, else on a running cell, else on the last cell's error."""
        link = self._link
        suspects, has_quit = link.debug()
        if suspects:
            request = Request("", tuple(suspects), addresses.token(), link.label_cell(), is_post_mortem=True)
            self._follow(request)
        elif has_quit:
            write(1, (self.interrupt() or "The ranks have been let go.") + "\n")
            link.answer(link.debugger.order.call_one(Order.ABORT))  # Threads can stop between cells too.

    def push(
        self,
        variables: Mapping[str, Any] | None = None,
        /,
        *,
        ranks: Ranks = None,
        scatter: bool = False,
        **more: Any,
    ) -> None:
        """Copy variables to the ranks: to all of them or, if that fails, to none. Tensors arrive on the CPU.

        With `scatter`, each rank gets its own part of each value, split along the first axis.
        """
        values = {**(variables or {}), **more}
        if bad := [name for name in values if not name.isidentifier()]:
            raise MonarchError(f"Nothing was pushed: {bad[0]!r} cannot be the name of a variable.")
        chosen, _ = self._select(ranks)
        shells = self._link.answer(self._coordinator.reach.call_one(self._link.port, chosen))
        receivers = [actor_mesh.take(shells, [at]) for at in range(len(chosen))] if scatter else [shells]
        to = [actor_mesh.urgent_delivery("push", each) for each in receivers]
        try:
            if scatter:
                parts = {name: transfer.split(name, value, len(chosen)) for name, value in values.items()}
                shares = [{name: parts[name][at] for name in parts} for at in range(len(chosen))]
            else:
                shares = [values]
            payloads = [transfer.serialize(share, to=each) for share, each in zip(shares, to, strict=True)]
        except MonarchError as error:
            raise MonarchError(f"Nothing was pushed: {error} Create it on the ranks, with %%remote.") from None
        # Whoever pushes a class or function by name means it as it is now.
        refresh = [definitions.id_of(value) for value in values.values() if isinstance(value, transfer.DEFINITIONS)]
        try:
            staged = [
                reply
                for receiver, payload in zip(receivers, payloads, strict=True)
                for reply in receiver.stage.call_each(payload, refresh)
            ]
            kept = _answers("Nothing was pushed", chosen, staged)
        except BaseException as error:
            shells.finish_push.broadcast(False)
            if isinstance(error, MemoryError):
                raise MonarchError(f"Nothing was pushed: {error}") from None
            raise
        _answers("The push did not finish", chosen, shells.finish_push.call_each(True))
        if own := sorted({name for names in kept for name in names} - _RANK_NAMES):
            write(
                2,
                f"The pushed code uses the ranks' own {', '.join(own)}. To use the kernel's, push by name.\n",
            )

    def pull(self, name: str, *, ranks: Ranks = None) -> Any:
        """Copy a variable back, as a `ValueMesh`, or as the plain value if `ranks` is one number.

        Tensors arrive on the CPU. The name may go on to an attribute, as in "model.module".
        """
        return self.pull_many([name], ranks=ranks)[name]

    def pull_many(self, names: Sequence[str], *, ranks: Ranks = None) -> dict[str, Any]:
        """Like `pull`, but variables that share objects go on sharing them."""
        return self._fetch(names, *self._select(ranks))

    def peek(self, expression: str, *, ranks: Ranks = None) -> dict[int, str]:
        """The repr of an expression on each rank, busy or not. It sees the locals of the running function."""
        return self._link.answer(self._coordinator.peek.call_one(expression, self._select(ranks)[0]))

    def complete(self, code: str, cursor: int, *, ranks: Ranks = None) -> list[Suggestion]:
        """What Tab would offer on one of the ranks. Nothing, if that does not answer within a second."""
        return self._promptly(self._coordinator.assist.call_one(Completing(code, cursor), self._select(ranks)[0])) or []

    def describe(self, name: str, detail: int = 0, *, ranks: Ranks = None) -> dict[str, Any] | None:
        """What `name?` would show on one of the ranks, by MIME type. None if it is not defined there."""
        question = Describing(name, detail)
        answer = self._promptly(self._coordinator.assist.call_one(question, self._select(ranks)[0]), late=False)
        return {"text/plain": _TOO_BUSY} if answer is False else answer

    def ranks_with(self, name: str) -> list[int]:
        """The ranks that have a variable. It does not wait for ranks that cannot answer."""
        answers = self._promptly(self._coordinator.peek.call_one(f"{name!r} in globals()", self._select(None)[0]))
        return [rank for rank, answer in (answers or {}).items() if answer == "True"]

    def reload(self, *, ranks: Ranks = None) -> None:
        """Load your edited modules again on the ranks. Their functions, classes and instances are updated in place."""
        code = f"__import__('importlib').import_module({modules.__name__!r}).reload()"
        self._follow(Request(code, self._select(ranks)[0], addresses.token(), self._link.label_cell(), is_reload=True))

    def logs(
        self, *, ranks: Ranks = None, level: int | str | None = None, cell: int | None = None, grep: str | None = None
    ) -> str:
        """The lines of the mesh's log that pass these filters, merged and labelled. It works after `stop` too."""
        chosen = logs.query_for(self.log, ranks, level, cell, grep)
        self.flush()
        return "".join(query.read(self.log_folder, chosen))

    def flush(self) -> None:
        """Wait until all that the mesh's actors and threads have printed so far has been shown and logged."""
        if not self.has_ended:
            self._link.flush()

    def stacks(self) -> str:
        return self._link.answer(self._coordinator.stacks.call_one())

    def status(self, *, may_be_recent: bool = False) -> list[RankStatus]:
        """With `may_be_recent`, which suits polling, the figures of a mesh at rest can be up to 10 s old."""
        return self._link.answer(self._coordinator.status.call_one(may_be_recent))

    def restart(self, *, ranks: Ranks = None, quiet: bool = False) -> None:
        """Replace the processes of some ranks, or all. The other ranks keep their variables and groups.

        With `quiet`, what setup cells print goes only to the log, so another thread may be following a cell.
        """
        link, chosen, restart = self._link, self._select(ranks)[0], self._coordinator.restart
        hosts = link.answer(self._coordinator.hosts_to_replace.call_one(link.port, chosen))
        with placement.origin_for(self._spec, hosts) as origin:
            if quiet:
                report = link.answer(restart.call_one(link.port, chosen, origin, 0, None))
            else:
                label = link.label_cell()
                report = link.follow(lambda follower: restart.call_one(link.port, chosen, origin, label, follower))
        self._conclude(report)

    def keep(self) -> None:
        """Let the mesh outlive this process, until someone stops it."""
        self._link.answer(self._coordinator.keep.call_one())

    def take_over(self) -> None:
        """Become the one front end that may run cells."""
        self._link.attach()

    def detach(self) -> None:
        """Keep the mesh, and leave it."""
        self.keep()
        self._link.answer(self._coordinator.detach.call_one(self._link.port))
        self._close()

    def stop(self) -> None:
        """End the ranks and all that they started. Procs that are a slice or a copy of a `ProcMesh` live on."""
        if self.is_closed:
            return
        record = self._link.record
        self._coordinator.end.call_one().exception()  # If it has died, so have its ranks.
        self._link.flush()
        host_client().stop((record.address,), "the mesh was stopped").get()
        if self.adopted is not None and self.adopted.is_owner:
            self.adopted.stop().get()
        registry.remove(record.name, record.token)
        self._close()

    def __repr__(self) -> str:
        return f"Mesh({self.name!r}, {self.extent})"

    def _follow(self, request: Request) -> None:
        link = self._link
        self._conclude(link.follow(lambda follower: self._coordinator.run.call_one(link.port, request, follower)))

    def _promptly(self, reply: Future[Any], late: Any = None) -> Any:
        try:
            return None if reply.exception(_EDITOR_SECONDS) else reply.get()
        except TimeoutError:
            return late

    def _close(self) -> None:
        self.is_closed = True
        self._link.close()

    def _select(self, ranks: Ranks) -> tuple[tuple[int, ...], bool]:
        """The ranks, and whether they were given as one number."""
        if self.is_closed:
            raise MonarchError(f"The mesh {self.name} has been stopped, or detached from.")
        return select(ranks, self.extent)

    def _fetch(self, names: Sequence[str] | None, ranks: tuple[int, ...], is_single: bool) -> dict[str, Any]:
        shells = self._link.answer(self._coordinator.reach.call_one(self._link.port, ranks))
        known = definitions.defined_here()  # Held until the values are loaded.
        payloads = _answers("Nothing was pulled", ranks, shells.fetch.call_each(names, frozenset(known)))
        try:
            loaded = [transfer.deserialize(payload, Arrival(refresh_copies=True)) for payload in payloads]
        except MonarchError as error:
            advice = "Pull something plainer, such as a state_dict."
            raise MonarchError(f"Nothing was pulled: in the kernel, {error} {advice}") from None
        if is_single:
            return loaded[0]
        whole = Shape.whole(self.extent)
        shape = whole if len(ranks) == len(whole.ranks) else whole.take(ranks)
        return {
            name: ValueMesh(shape, {rank: values[name] for rank, values in zip(ranks, loaded, strict=True)})
            for name in loaded[0]
        }

    def _conclude(self, report: Report | None) -> None:
        assert report is not None
        for ranks, bundle in report.displays:
            screen.show_result(ranks, bundle)
        if failure := report.failure:
            if failure.is_interruption:
                raise interruption(failure.report)
            raise RemoteError(failure.summary, failure.report, failure.ranks)


def _answers[T](heading: str, ranks: Sequence[int], replies: Sequence[Future[T]]) -> list[T]:
    errors = {rank: error for rank, reply in zip(ranks, replies, strict=True) if (error := reply.exception())}
    if errors:
        causes = ((rank, _cause_of(error)) for rank, error in errors.items())
        where = [f"on {name_ranks(each)}, {cause}" for cause, each in group_ranks(causes).items()]
        others = [rank for rank in ranks if rank not in errors]
        advice = f" `--ranks {selector.label_of(others)}` selects the others." if others else ""
        raise MonarchError(f"{heading}: {' And '.join(where)}{advice}")
    return [reply.get() for reply in replies]


def _cause_of(error: BaseException) -> str:
    if isinstance(error, SupervisionError) and error.proc_ended:
        return f"the process {error.proc_ended}."
    return str(error.exception if isinstance(error, ActorError) else error)
