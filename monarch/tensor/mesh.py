"""A mesh of procs as the home of distributed tensors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch

from monarch.hosts.proc_mesh import ProcMesh
from monarch.runtime.selector import name_ranks
from monarch.runtime.shape import MeshView, Point, Shape
from monarch.tensor import activation, seeds, slots
from monarch.tensor.activation import Activation
from monarch.tensor.engine import Engine, engine_of
from monarch.tensor.layout import Layout
from monarch.tensor.operators import Numbered
from monarch.tensor.state import active
from monarch.tensor.storage import Storage, wrap

Dimensions = str | Sequence[str]

_INDEX = Layout.contiguous((), torch.int64, torch.device("cpu"))


class DeviceMesh(MeshView):
    """Get one from `spawn_tensor_engine`, or from `with procs.activate() as mesh`. Equal meshes are one object."""

    def __init__(self, engine: Engine, shape: Shape) -> None:
        self.engine, self._shape = engine, shape
        self.team = engine.outbox.team(shape.ranks)

    def activate(self) -> Activation[Self]:
        """Make new tensors on every rank of this mesh, from now on or until the end of the `with` block."""
        if self.engine.ended:
            raise RuntimeError(self.engine.ended)
        return Activation("mesh", self, self)

    def deactivate(self) -> None:
        activation.deactivate([self])

    def rank(self, dims: Dimensions) -> torch.Tensor:
        """Each rank's index along a dimension, or along several with the last the fastest, as a 0-d int64 tensor."""
        indices = {rank: index for members in self.groups(dims) for index, rank in enumerate(members)}
        storage = Storage(self, active.stream, _INDEX.nbytes)
        self.engine.issue(self.team, Numbered().encode(), (), (storage.id,), indices)
        tensor: torch.Tensor = wrap(storage, _INDEX)
        return tensor

    @property
    def ranks(self) -> dict[str, torch.Tensor]:
        return {label: self.rank(label) for label in self.extent}

    def process_group(self, dims: Dimensions) -> ProcessGroup:
        """As an argument of a remote function, it becomes the group of the ranks that differ only in `dims`."""
        return ProcessGroup(self, self.labels(dims))

    def exit(self) -> None:
        """Wait for all work, and end the engine of these procs. Raises the first error that nobody has fetched."""
        activation.deactivate(list(self.engine.meshes.values()))
        self.engine.exit()

    def labels(self, dims: Dimensions) -> tuple[str, ...]:
        """Dimensions of this mesh. None at all means every one."""
        if not isinstance(dims, str | Sequence):
            raise TypeError(f"Dimensions of a mesh are given by name, as {self.extent.labels} are, not as {dims!r}.")
        labels = (dims,) if isinstance(dims, str) and dims else tuple(dims) or tuple(self.extent)
        self.size(labels)
        if len(set(labels)) < len(labels):
            raise ValueError(f"A dimension is repeated in {list(labels)}.")
        return labels

    def groups(self, dims: Dimensions) -> tuple[tuple[int, ...], ...]:
        """The ranks, grouped so that those in one group differ only in these dimensions."""
        return _groups(self._shape, self.labels(dims))

    def _view(self, shape: Shape) -> Self:
        view: Self = _mesh_on(self.engine, shape)
        return view

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceMesh stays in the process that drives it; send its `sizes`, or the ProcMesh")

    def __repr__(self) -> str:
        is_whole = len(self) == len(self.engine.procs)
        return f"DeviceMesh({self.extent}{'' if is_whole else ', on ' + name_ranks(self._shape.ranks)})"


@dataclass(frozen=True)
class ProcessGroup:
    mesh: DeviceMesh
    dims: tuple[str, ...]

    def size(self) -> int:
        return self.mesh.size(self.dims)

    def __reduce__(self) -> tuple[Any, ...]:
        if reduced := slots.reduce(slots.GROUP, self):
            return reduced
        raise TypeError("a mesh's process group can only be an argument of a remote function")


def spawn_tensor_engine(procs: ProcMesh) -> DeviceMesh:
    """These procs as a home for tensors. All slices of a mesh share one engine, which starts on first use."""
    if not isinstance(procs, ProcMesh):
        raise TypeError(f"A tensor engine runs on a ProcMesh, as from `this_host().spawn_procs(...)`, not {procs!r}.")
    procs._require_live()
    engine = engine_of(procs._procs, procs._group, procs._shape.root)
    if procs._lease:
        procs._lease.before_stop[engine.id] = engine.before_procs_stop
    seeds.install()
    mesh: DeviceMesh = _mesh_on(engine, procs._shape)
    return mesh


def as_device_mesh(mesh: DeviceMesh | ProcMesh) -> DeviceMesh:
    return mesh if isinstance(mesh, DeviceMesh) else spawn_tensor_engine(mesh)


def _mesh_on(engine: Engine, shape: Shape) -> Any:
    key = (shape.extent, shape.ranks)
    return engine.meshes.get(key) or engine.meshes.setdefault(key, DeviceMesh(engine, shape))


@functools.lru_cache(256)
def _groups(shape: Shape, labels: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    groups: dict[tuple[int, ...], list[tuple[list[int], int]]] = {}
    for at, rank in enumerate(shape.ranks):
        point = Point(at, shape.extent)
        others = tuple(point[label] for label in shape.extent if label not in labels)
        groups.setdefault(others, []).append(([point[label] for label in labels], rank))
    return tuple(tuple(rank for _, rank in sorted(members)) for members in groups.values())
