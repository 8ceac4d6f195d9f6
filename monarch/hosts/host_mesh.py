"""Meshes of hosts: this machine, or workers that have been attached."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from monarch.hosts import limits, mirror
from monarch.hosts.attachment import Attachment
from monarch.hosts.change import Change
from monarch.hosts.client import host_client
from monarch.hosts.greeting import Contact, HostInfo
from monarch.hosts.lease import Lease, start_processes
from monarch.hosts.proc_mesh import ProcMesh, checked_extent
from monarch.hosts.setup import Setup
from monarch.hosts.worker import check_trust
from monarch.links.endpoint import Endpoint
from monarch.runtime import calls
from monarch.runtime import future as futures
from monarch.runtime.context import current_owner
from monarch.runtime.future import Creation, Future
from monarch.runtime.messages import Drain
from monarch.runtime.shape import ONE_PLACE, Extent, MeshView, Shape


class Folders(Protocol):
    dirs: dict[Path, str]
    """The place of each within the workspace."""


class _Hold:
    """The owner's hold on attached hosts, which their slices share."""

    def __init__(self, attachment: Attachment, infos: Future[list[HostInfo]]) -> None:
        self.infos = infos
        self.leases: list[Lease] = []
        self.ended: Future[None] | None = None
        self.how = ""
        self._attachment, self._owner = attachment, current_owner()
        self._owner.others[self] = self.end

    def end(self, reason: str, ends_workers: bool = False) -> Future[None]:
        if self.ended is None:
            self.how = "shut down" if ends_workers else "stopped"
            self._owner.others.pop(self, None)
            # Workers can only be shut down once they have been reached.
            before = [lease.stop(reason) for lease in self.leases] + [self.infos] * ends_workers
            self.ended = futures.all_done(before).and_then(lambda: self._attachment.let_go(reason, ends_workers))
        return self.ended


class HostMesh(MeshView, Creation):
    """Machines on which procs can be started. Slices and copies sent in messages cannot stop it."""

    def __init__(self, shape: Shape, agents: tuple[str, ...] = ()) -> None:
        """Without `agents`, it is this process's own machine."""
        self._shape, self._agents = shape, agents
        self._hold: _Hold | None = None
        self._is_owner = False

    @classmethod
    def attaching(cls, finders: Sequence[Callable[[], Contact]]) -> Self:
        attachment = Attachment(len(finders))
        mesh = cls(Shape.whole(Extent(["hosts"], [len(finders)])), attachment.agents)
        mesh._hold, mesh._is_owner = _Hold(attachment, futures.all_of(attachment.connect(finders))), True
        return mesh

    @property
    def is_owner(self) -> bool:
        return self._is_owner

    @property
    def initialized(self) -> Future[bool]:
        """True once each host is ready. It raises if a worker is unreachable, or has another key or version."""
        self._require_live()
        ready = futures.all_of([calls.ask_agent(agent, functools.partial(Drain, (), False)) for agent in self._chosen])
        if self._is_owner and (hold := self._hold):  # Its error is the plainer one.
            return hold.infos.and_then(lambda: hold.infos if hold.infos.exception() else ready).then(lambda _: True)
        return ready.then(lambda _: True)

    def spawn_procs(
        self, per_host: Mapping[str, int] | None = None, bootstrap: Setup | None = None, name: str | None = None
    ) -> ProcMesh:
        """Start processes, as in `spawn_procs({"gpus": 4})`. The mesh is returned, and usable, at once.

        On this machine they inherit this process's environment, directory and `sys.path`, and elsewhere their
        worker's. Each runs `bootstrap` before any actor, and before it imports torch. `name` is that of their log.
        """
        self._require_live()
        if not isinstance(per_host, Mapping | None):
            raise TypeError(f'per_host must name its dimensions, as in spawn_procs({{"gpus": 4}}), not {per_host!r}.')
        if clash := self.sizes.keys() & (per_host or {}).keys():
            raise ValueError(f"The hosts already have a dimension {min(clash)!r}. Give that of per_host another name.")
        extent = checked_extent({**self.sizes, **(per_host or {})}, is_here=not self._agents)
        limits.require_room(extent.nelements // len(self), "A host", limits.MOST_PROCS, "that is the limit")
        lease = start_processes(extent, bootstrap, name=name, agents=self._chosen)
        if self._hold:
            self._hold.leases = [*(each for each in self._hold.leases if not each.stopped), lease]
        return ProcMesh.owning(lease)

    def stop(self) -> Future[None]:
        """End the procs on these hosts, and leave the workers for another `attach_to_workers`."""
        return self._own_hold().end("its hosts were stopped")

    def shutdown(self) -> Future[None]:
        """End the procs on these hosts, and the workers too."""
        hold = self._own_hold()
        if hold.how == "stopped":
            raise RuntimeError("HostMesh has already been stopped. To end its workers, attach to them again.")
        return hold.end("its hosts were shut down", ends_workers=True)

    def sync_workspace(self, workspace: Folders, conda: bool = False, auto_reload: bool = False) -> Change:
        """Mirror folders to `$WORKSPACE_DIR` on each host. With `auto_reload`, procs run changed modules again."""
        if conda:
            raise NotImplementedError("Environments are not copied. Install the packages on each host.")
        if not (self._is_owner and (hold := self._hold)):
            raise RuntimeError("sync_workspace needs a whole HostMesh, from attach_to_workers or a job.")
        listings = {source: mirror.list_files(source) for source in workspace.dirs}
        theirs = [ProcMesh(each.shape, each.procs) for each in hold.leases if auto_reload and not each.stopped]
        helpers = self.spawn_procs(name="sync_workspace")

        def sync() -> None:
            try:
                mirrors, written = helpers.spawn("mirror", mirror.Mirror), set[str]()
                for source, folder in workspace.dirs.items():
                    written |= mirror.copy(mirrors, source, folder, listings[source])
            finally:
                helpers.stop().get()
            for procs in theirs if written else ():
                reloaders: Any = procs.spawn("reload", mirror.Mirror)
                try:
                    reloaders.reload.call(written).get()
                finally:
                    reloaders.stop()

        return Change([futures.in_thread(sync, "monarch-sync")])

    @property
    def _chosen(self) -> list[str]:
        return [self._agents[rank] for rank in self._shape.ranks] if self._agents else []

    def _require_live(self) -> None:
        if self._hold and self._hold.ended:
            raise RuntimeError(f"HostMesh has already been {self._hold.how}")

    def _own_hold(self) -> _Hold:
        if not (self._is_owner and self._hold):
            raise ValueError("Only the whole HostMesh from attach_to_workers or a job can be stopped or shut down.")
        return self._hold

    def _view(self, shape: Shape) -> Self:
        view = type(self)(shape, self._agents)
        view._hold = self._hold
        return view

    async def __aenter__(self) -> Self:
        self._own_hold()
        self._require_live()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._own_hold().end("its hosts were shut down", ends_workers=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shape, self._agents or (host_client().agent(),))

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def this_host() -> HostMesh:
    """The machine that the caller runs on. It has no dimensions."""
    return HostMesh(ONE_PLACE)


def attach_to_workers(
    *,
    private_key: None = None,
    ca: str | None = None,
    workers: Iterable[str | Future[str]],
    name: str | None = None,
) -> HostMesh:
    """The hosts of running workers, as `{hosts: len(workers)}`. It returns at once: errors are in `initialized`.

    Every connection is secured with your key, whatever `ca` is.
    """
    check_trust(private_key, ca)
    if isinstance(workers, str) or not isinstance(workers, Iterable) or not (workers := list(workers)):
        raise ValueError(f'workers must be a list of addresses, such as ["tcp://a:26600"], not {workers!r}.')
    for worker in workers:
        if not isinstance(worker, Future):
            Endpoint.parse(worker)
    return HostMesh.attaching([functools.partial(_contact, worker) for worker in workers])


def _contact(worker: str | Future[str]) -> Contact:
    return Contact.at(Endpoint.parse(worker.get() if isinstance(worker, Future) else worker))
