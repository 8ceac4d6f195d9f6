"""Allocators: where the procs of a mesh come from.

alloc = ProcessAllocator().allocate(AllocSpec(AllocConstraints(), hosts=2, gpus=4))
procs = ProcMesh.from_alloc(alloc)
"""

import abc
import asyncio
import enum
import functools
import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from monarch.hosts import lease
from monarch.hosts.attachment import Attachment
from monarch.hosts.greeting import Contact
from monarch.hosts.lease import Lease
from monarch.hosts.proc_mesh import checked_extent
from monarch.hosts.setup import Setup
from monarch.links.endpoint import Endpoint
from monarch.runtime import addresses
from monarch.runtime import future as futures
from monarch.runtime.future import Creation, Future
from monarch.runtime.shape import Extent
from monarch.tools import commands

__all__ = [
    "ALLOC_LABEL_PROC_MESH_NAME",
    "AllocConstraints",
    "AllocHandle",
    "AllocSpec",
    "Allocator",
    "ChannelAddr",
    "ChannelTransport",
    "LocalAllocator",
    "ProcessAllocator",
    "RemoteAllocInitializer",
    "RemoteAllocator",
    "StaticRemoteAllocInitializer",
    "TorchXRemoteAllocInitializer",
]

ALLOC_LABEL_PROC_MESH_NAME = "procmesh.monarch.meta.com/name"


@dataclass
class AllocConstraints:
    """Labels by which an allocator picks its machines. Allocators for this machine ignore them."""

    match_labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.match_labels = dict(self.match_labels or {})


class AllocSpec:
    """The dimensions of a mesh, in the order of the keywords."""

    def __init__(self, constraints: AllocConstraints, **dims: int) -> None:
        self.constraints, self.extent = constraints, dims

    def __repr__(self) -> str:
        return f"AllocSpec({self.constraints}, {self.extent})"


def _sizes_of(spec: AllocSpec) -> dict[str, int]:
    if not isinstance(spec, AllocSpec):
        raise TypeError(f"allocate takes a spec such as AllocSpec(AllocConstraints(), gpus=4), not {spec!r}.")
    return spec.extent


class AllocHandle(Creation):
    """Room for one mesh, which `ProcMesh.from_alloc` starts."""

    def __init__(
        self,
        extent: Extent,
        start: Callable[[Extent, Setup | None], Lease],
        stream_logs: bool,
        initialized: Future[bool] | None = None,
    ) -> None:
        self._extent, self._start, self.stream_logs = extent, start, stream_logs
        self._initialized = initialized or futures.finished(True)
        self._is_used = False

    @property
    def initialized(self) -> Future[bool]:
        return self._initialized

    def reshape(self, extent: Mapping[str, int]) -> AllocHandle:
        """The same procs under other dimensions. Use the result in place of this one."""
        reshaped = checked_extent(extent, is_here=False)
        if reshaped.nelements != self._extent.nelements:
            raise ValueError(f"{self._extent} cannot be reshaped to {reshaped}: the number of procs must stay.")
        self._use()
        return AllocHandle(reshaped, self._start, self.stream_logs, self._initialized)

    def start(self, setup: Setup | None) -> Lease:
        self._use()
        try:
            return self._start(self._extent, setup)
        except TypeError, ValueError:
            self._is_used = False
            raise

    def _use(self) -> None:
        if self._is_used:
            raise RuntimeError("This allocation has already been used. Call `allocate` again for another mesh.")
        self._is_used = True


class Allocator(abc.ABC):
    @abc.abstractmethod
    def allocate(self, spec: AllocSpec) -> AllocHandle: ...


class LocalAllocator(Allocator):
    """Procs inside this process, which share its globals and `os.environ`."""

    def allocate(self, spec: AllocSpec) -> AllocHandle:
        return AllocHandle(checked_extent(_sizes_of(spec)), lease.start_inside, stream_logs=False)


class ProcessAllocator(Allocator):
    """Processes on this machine, with the variables `envs`.

    `program` and `args` make up a command that starts Python, such as `sys.executable, ["-X", "dev"]` or
    `"numactl", ["--membind=0", sys.executable]`.
    """

    def __init__(
        self,
        program: str | os.PathLike[str] = sys.executable,
        args: Sequence[str] | None = None,
        envs: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(args, str):
            raise TypeError(f"args must be a list of arguments, not the string {args!r}.")
        self._command, self._variables = [os.fspath(program), *map(os.fspath, args or ())], dict(envs or {})

    def allocate(self, spec: AllocSpec) -> AllocHandle:
        start = functools.partial(lease.start_processes, variables=self._variables, command=self._command)
        return AllocHandle(checked_extent(_sizes_of(spec)), start, stream_logs=True)


class ChannelTransport(enum.Enum):
    Tcp = "tcp"
    Unix = "unix"


class ChannelAddr:
    @staticmethod
    def any(transport: ChannelTransport) -> str:
        """An address on this machine at which a worker can listen."""
        if transport is ChannelTransport.Unix:
            return f"unix!{addresses.runtime_root()}/worker-{addresses.token()}"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return f"tcp!127.0.0.1:{probe.getsockname()[1]}"


class RemoteAllocInitializer(abc.ABC):
    @abc.abstractmethod
    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        """The addresses of workers. It is called once for each allocation."""


class StaticRemoteAllocInitializer(RemoteAllocInitializer):
    def __init__(self, *addrs: str) -> None:
        self.addrs = list(addrs)

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        return list(self.addrs)


class TorchXRemoteAllocInitializer(RemoteAllocInitializer):
    """The workers of a job that has been submitted, by a handle such as `slurm:///123`."""

    def __init__(self, server_handle: str, /, transport: str | None = None, port: int | None = None) -> None:
        self.server_handle, self.transport, self.port = server_handle, transport, port

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        server = await commands.server_ready(self.server_handle)
        if server is None or not server.is_running:
            raise RuntimeError(f"{self.server_handle} does not exist or is in a terminal state")
        names, name = server.get_mesh_names(), match_labels.get(ALLOC_LABEL_PROC_MESH_NAME)
        if name is None and len(names) != 1:
            raise RuntimeError(
                f"{len(names)} proc meshes in {self.server_handle}, please specify the mesh name as a match label "
                f"`{ALLOC_LABEL_PROC_MESH_NAME}`"
            )
        return server.get_mesh_spec(name or names[0]).server_addrs(self.transport, self.port)


class RemoteAllocator(Allocator):
    """Procs on workers. The last dimension is within a host, and the others take hosts in the initializer's order."""

    def __init__(
        self, world_id: str, initializer: RemoteAllocInitializer, heartbeat_interval: timedelta | None = None
    ) -> None:
        """`heartbeat_interval` has no effect: hosts are always checked twice a second."""
        self.world_id, self.initializer = world_id, initializer

    def allocate(self, spec: AllocSpec) -> AllocHandle:
        extent = checked_extent(_sizes_of(spec), is_here=False)
        count = extent.nelements // extent.sizes[-1] if len(extent) else 1
        found = futures.in_thread(functools.partial(self._find, spec, count), "monarch-allocate")

        def start(extent: Extent, setup: Setup | None) -> Lease:
            attachment = Attachment(count)
            try:
                procs = lease.start_processes(extent, setup, agents=attachment.agents)
            except BaseException:
                attachment.let_go("its procs could not be started")
                raise
            finders = [lambda at=at: found.get()[at] for at in range(count)]
            attachment.connect(finders, heading="no process has ever been allocated on {}: ")
            procs.then_let_go(attachment.let_go)
            return procs

        return AllocHandle(extent, start, stream_logs=True, initialized=found.then(lambda _: True))

    def _find(self, spec: AllocSpec, count: int) -> list[Contact]:
        try:
            found = asyncio.run(self.initializer.initialize_alloc(spec.constraints.match_labels))
            contacts = [Contact(address, Endpoint.parse(address)) for address in found or ()]
        except Exception as error:  # User code. The API has it arrive as a RuntimeError.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        if not contacts:
            raise RuntimeError("initializer must return non-empty list of addresses")
        if len(contacts) < count:
            raise RuntimeError(f"{spec.extent} needs {count} hosts, but the initializer gave {len(contacts)}.")
        return contacts
