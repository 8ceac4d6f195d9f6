"""What a coordinator's ranks stand on: their hosts, torch's store, and the user's modules."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from monarch.collectives.store import Stores
from monarch.hosts import environment, mirror
from monarch.hosts.attachment import Attachment
from monarch.hosts.client import host_client
from monarch.hosts.mirror import Mirror
from monarch.runtime import actor_mesh, addresses
from monarch.runtime import future as futures
from monarch.runtime.actor import endpoint
from monarch.runtime.messages import Additions
from monarch.runtime.node import local_node
from monarch.runtime.shape import ONE_PLACE, Extent, Shape
from monarch_kernel.errors import MonarchError
from monarch_kernel.protocol import MeshSpec, Origin


class Steward(Mirror):
    """Does on each attached host what the coordinator does on its own. It has a proc apart from the ranks."""

    @endpoint
    def gpus(self) -> tuple[int, bool]:
        return _gpus()


class Premises:
    stores: Stores

    def __init__(self, spec: MeshSpec) -> None:
        self.agents = [host_client().agent()] * (spec.cluster.hosts if spec.cluster else 1)
        self.store_at = ("", 0)
        self.child_store = 0
        """The number of the store in which the ranks' children are to meet."""
        self._spec = spec
        self._attachments: dict[int, Attachment] = {}
        self._additions: Additions | None = None
        self._stewards: dict[int, str] = {}
        """The proc of each host's."""
        self._steward_id = actor_mesh.new_actor_id("steward")
        self._store_keeper = ""

    def take(self, origin: Origin) -> None:
        if origin.launched:
            origin.launched.attachment.hand_over()
            for host, agent in zip(origin.hosts, origin.launched.attachment.agents, strict=True):
                self.agents[host], self._attachments[host] = agent, origin.launched.attachment
                local_node().watch(agent)
        if isinstance(origin.environment, Additions):
            self._additions = origin.environment

    def adopt(self, procs: Sequence[str], origin: Origin) -> None:
        if addresses.is_remote(procs[0]):
            self.agents = list(addresses.by_agent(procs))
            self._additions = environment.additions(origin.environment.preload, {})

    @property
    def is_store_lost(self) -> bool:
        return self._store_keeper in local_node().ended

    def lost_hosts(self) -> tuple[int, ...]:
        return tuple(host for host, agent in enumerate(self.agents) if agent in local_node().ended)

    async def let_go(self, reason: str) -> None:
        await futures.all_done([attachment.let_go(reason) for attachment in set(self._attachments.values())])

    async def choose_backend(self, per_host: int) -> tuple[str, bool]:
        """The backend, and whether each rank gets a GPU."""
        if (asked := self._spec.backend) == "gloo":
            return asked, False
        counts, has_nccl = zip(
            *((await self._on().gpus.call()).values() if self._additions else [_gpus()]), strict=True
        )
        has_gpus = min(counts) >= per_host
        if asked == "nccl" and not (has_gpus and all(has_nccl)):
            lack = "this build of torch has no NCCL" if has_gpus else f"there are {min(counts)} for {per_host} ranks"
            raise MonarchError(f"NCCL needs a GPU for each rank, but {lack}. Start fewer ranks, or use --backend gloo.")
        backend = ("nccl" if has_gpus and all(has_nccl) else "gloo") if asked == "auto" else asked
        return backend, backend != "gloo" and has_gpus

    async def serve_store(self, anew: bool) -> bool:
        """Returns whether `store_at` has changed. Ranks need not be able to reach the user's machine."""
        if not anew and not self.is_store_lost:
            self.child_store += 1  # The children of a dead rank may have used it.
            return False
        if self._additions:
            self._on([0])  # Its proc is started on first use.
        keeper = self._stewards[0] if self._additions else local_node().address
        if keeper != self._store_keeper:
            self.stores = actor_mesh.spawn(actor_mesh.new_actor_id("stores"), Stores, ((), {}), ONE_PLACE, [keeper])
        self.store_at = await self.stores.start_anew.call_one()
        self._store_keeper, self.child_store = keeper, 0
        return True

    async def copy_modules(self) -> None:
        """To the hosts that do not share the disk that they are on."""
        if self._additions and (hosts := [host for host in range(len(self.agents)) if host not in self.lost_hosts()]):
            copy = functools.partial(_copy_modules, self._on(hosts), self._additions.path)
            await futures.in_thread(copy, "monarch-copy")

    def _on(self, hosts: Sequence[int] | None = None) -> Steward:
        assert self._additions
        hosts, node = range(len(self.agents)) if hosts is None else hosts, local_node()
        new = [host for host in hosts if host not in self._stewards or self._stewards[host] in node.ended]
        self._stewards |= {host: addresses.new_procs([self.agents[host]], 1)[0] for host in new}
        whole = Shape.whole(Extent(["hosts"], [len(self.agents)]))
        procs = [self._stewards.get(host, "") for host in whole.ranks]
        if new:
            host_client().start([procs[host] for host in new], self._additions, 0, self._spec.log, is_service=True)
            actor_mesh.spawn(self._steward_id, Steward, ((), {}), whole.take(new), procs)
        return actor_mesh.reference(self._steward_id, Steward, whole.take(hosts), procs)


def _gpus() -> tuple[int, bool]:
    return torch.cuda.device_count(), dist.is_nccl_available()


def _copy_modules(stewards: Steward, folders: Sequence[str]) -> None:
    for folder in map(Path, folders):
        if hosts := mirror.hosts_without(stewards, folder):
            try:
                listing = mirror.list_files(folder, modules_only=True)
            except ValueError as error:
                raise MonarchError(str(error)) from None
            mirror.copy(actor_mesh.take(stewards, hosts), folder, str(folder), listing)
