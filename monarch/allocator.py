"""Allocators: where the procs of a mesh come from.

alloc = ProcessAllocator().allocate(AllocSpec(AllocConstraints(), hosts=2, gpus=4))
procs = ProcMesh.from_alloc(alloc)
"""

import abc
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from monarch.hosts import lease
from monarch.hosts.lease import Lease
from monarch.hosts.proc_mesh import checked_extent
from monarch.hosts.setup import Setup
from monarch.runtime import future as futures
from monarch.runtime.future import Creation, Future
from monarch.runtime.shape import Extent

__all__ = ["AllocConstraints", "AllocHandle", "AllocSpec", "Allocator", "LocalAllocator", "ProcessAllocator"]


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


class AllocHandle(Creation):
    """Room for one mesh, which `ProcMesh.from_alloc` starts."""

    def __init__(self, extent: Extent, start: Callable[[Extent, Setup | None], Lease], stream_logs: bool) -> None:
        self._extent, self._start, self.stream_logs = extent, start, stream_logs
        self._is_used = False

    @property
    def initialized(self) -> Future[bool]:
        return futures.finished(True)

    def reshape(self, extent: Mapping[str, int]) -> "AllocHandle":
        """The same procs under other dimensions. Use the result in place of this one."""
        reshaped = checked_extent(extent)
        if reshaped.nelements != self._extent.nelements:
            raise ValueError(f"{self._extent} cannot be reshaped to {reshaped}: the number of procs must stay.")
        self._use()
        return AllocHandle(reshaped, self._start, self.stream_logs)

    def start(self, setup: Setup | None) -> Lease:
        self._use()
        try:
            return self._start(self._extent, setup)
        except (TypeError, ValueError):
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
        return AllocHandle(checked_extent(spec.extent), lease.start_inside, stream_logs=False)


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
        return AllocHandle(checked_extent(spec.extent), start, stream_logs=True)
