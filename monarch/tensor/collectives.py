"""Reductions across a mesh, and copies from one mesh to another."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from monarch.runtime.shape import Index, Point, Shape
from monarch.tensor import torch_hooks
from monarch.tensor.dispatch import upload
from monarch.tensor.exchanges import FOLDS, Reduce, Transfer
from monarch.tensor.layout import Layout
from monarch.tensor.mesh import DeviceMesh, Dimensions, as_device_mesh
from monarch.tensor.peers import Members
from monarch.tensor.state import active
from monarch.tensor.storage import Handle, Storage, check, misuse, wrap
from monarch.tensor.streams import Stream, as_held

if TYPE_CHECKING:
    from monarch.hosts.proc_mesh import ProcMesh


_LOAD = 16
_BUCKET_BYTES = 4 << 20


def reduce[T](tensors: T, dims: Dimensions, reduction: str = "sum", scatter: bool = False, mesh: None = None) -> T:
    """`Tensor.reduce`, for each tensor in a tuple, list or dict."""
    leaves: list[Any] = []
    _each(tensors, leaves.append)
    results = iter(_reduce_all(leaves, dims, reduction, scatter, mesh))
    return _each(tensors, lambda _: next(results))


def reduce_[T](tensors: T, dims: Dimensions, reduction: str = "sum", scatter: bool = False, mesh: None = None) -> T:
    """`Tensor.reduce_`, for each tensor in a tuple, list or dict."""
    if scatter or reduction == "stack":
        raise ValueError("reduce_ works in place, so it can neither scatter nor stack. Use reduce.")
    leaves: list[Any] = []
    _each(tensors, leaves.append)
    for tensor in leaves:
        check("reduce_", [tensor], [0])
    for tensor, result in zip(leaves, _reduce_all(leaves, dims, reduction, scatter, mesh), strict=True):
        tensor.copy_(result)
    return tensors


def to_mesh[T](tensors: T, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None) -> T:
    """`Tensor.to_mesh`, for each tensor in a tuple, list or dict. Every rank gets a copy of a local one."""

    def move(tensor: Any) -> Any:
        if isinstance(tensor, Handle | Sliced):
            return tensor.to_mesh(mesh, stream)  # type: ignore[union-attr]
        if active.recording:
            active.recording.refuse("it copies a local tensor to the ranks")
        copy = upload(tensor, as_device_mesh(mesh))
        copy._held.stream = as_held(stream) if stream else active.stream
        return copy

    return _each(tensors, move)


def slice_mesh[T](tensors: T, **indices: Index) -> T:
    """`Tensor.slice_mesh`, for each tensor in a tuple, list or dict."""
    return _each(tensors, lambda tensor: Sliced(tensor, indices))


class Sliced:
    """A tensor on some of its ranks, which can only be copied to a mesh."""

    def __init__(self, tensor: Any, indices: dict[str, Index]) -> None:
        check("slice_mesh", [tensor], any_stream=True)
        self._tensor, self._source = tensor, tensor._held.mesh.slice(**indices)

    def to_mesh(self, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None) -> Any:
        return transfer(self._tensor, self._source, as_device_mesh(mesh), stream)

    def __repr__(self) -> str:
        return f"<{self._tensor._layout} on {self._source}, for to_mesh>"


def reduce_into(tensor: Any, dims: Dimensions, reduction: str, scatter: bool, mesh: None, out: Any) -> Any:
    check("reduce", [tensor, out], [1])
    result = reduce(tensor, dims, reduction, scatter, mesh)
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise TypeError(f"The reduction gives {result!r}, which cannot be written to {out!r}.")
    return out.copy_(result)


def _reduce_all(tensors: list[Any], dims: Dimensions, reduction: str, scatter: bool, mesh: None) -> Iterator[Any]:
    """Small neighbours share a collective. A bucket is issued when its first result is needed, to save memory."""
    if mesh is not None:
        raise NotImplementedError("reduce cannot change the mesh. Follow it with `to_mesh`.")
    buckets: list[list[Any]] = []
    kind, size = None, 0
    for tensor in tensors:
        check("reduce", [tensor])
        _refuse_grad("reduce", tensor)
        size += tensor.nbytes
        if kind != (kind := (tensor._held.mesh, tensor.dtype, tensor.device)) or size > _BUCKET_BYTES:
            buckets.append([])
            size = tensor.nbytes
        buckets[-1].append(tensor)
    plans = []
    for bucket in buckets:  # All of them first, so that a refusal leaves nothing half done.
        own, sources = bucket[0]._held.mesh, tuple(tensor._layout for tensor in bucket)
        plans.append((own, bucket, *_reduction(sources, own.groups(dims), own.labels(dims), reduction, scatter)))
    for own, bucket, code, layouts in plans:
        own.engine.introduce_ranks()
        made = [Storage(own, active.stream, layout.nbytes) for layout in layouts]
        own.engine.issue(own.team, code, [each._held.id for each in bucket], [each.id for each in made], None, _LOAD)
        yield from map(wrap, made, layouts, strict=True)


def transfer(tensor: Any, source: DeviceMesh, mesh: DeviceMesh, stream: Stream | None) -> Any:
    check("to_mesh", [tensor])
    _refuse_grad("to_mesh", tensor)
    if mesh.engine is not source.engine:
        raise ValueError(
            source.engine.ended
            or "to_mesh copies between slices of one mesh of procs, but these were spawned apart. "
            "Spawn them together, or fetch the tensor and pass that to `monarch.to_mesh`."
        )
    for label, size in source.extent.dims:
        if mesh.sizes.get(label) != size:
            raise ValueError(
                f"to_mesh matches dimensions by name, but {label}={size} of {source.extent} is not in {mesh.extent}. "
                "Choose the senders with `slice_mesh`."
            )
    if extra := [label for label, size in mesh.extent.dims if label not in source.sizes and size > 1]:
        warnings.warn(f"to_mesh broadcasts along {extra}, which {source.extent} lacks.", stacklevel=3)
    code, layout, ranks = _transfer(tensor._layout, source._shape, mesh._shape)
    mesh.engine.introduce_ranks()
    storage = Storage(mesh, as_held(stream) if stream else active.stream, layout.nbytes)
    mesh.engine.issue(mesh.engine.outbox.team(ranks), code, [tensor._held.id], [storage.id], None, _LOAD)
    return wrap(storage, layout)


@functools.lru_cache(4096)
def _reduction(
    sources: tuple[Layout, ...], groups: tuple[Members, ...], labels: Sequence[str], reduction: str, scatter: bool
) -> tuple[bytes, tuple[Layout, ...]]:
    if reduction not in (*FOLDS, "stack"):
        raise ValueError(f"{reduction!r} is not a reduction. They are {', '.join(FOLDS)} and stack.")
    if len(labels) > 1 and (scatter or reduction == "stack"):
        raise ValueError(f"stack and scatter work along one dimension, not along {list(labels)}.")
    dtype, count = sources[0].dtype, len(groups[0])
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    fits = {"avg": not is_exact, "min": not dtype.is_complex, "max": not dtype.is_complex}
    if not fits.get(reduction, is_exact or not reduction.startswith("b")):
        raise TypeError(f"The reduction {reduction!r} is not defined for {dtype}. Convert the tensor first.")

    def result_of(source: Layout) -> Layout:
        size = source.size
        if scatter and size[:1] != (count,):
            raise TypeError(f"To scatter among {count} ranks, the first axis must have size {count}, unlike {size}.")
        if scatter != (reduction == "stack"):
            size = size[1:] if scatter else (count, *size)
        return Layout.contiguous(size, dtype, source.device)

    results = tuple(map(result_of, sources))
    return Reduce(sources, results, groups, reduction, scatter).encode(), results


@functools.lru_cache(4096)
def _transfer(source: Layout, senders: Shape, receivers: Shape) -> tuple[bytes, Layout, tuple[int, ...]]:
    routes: dict[int, list[int]] = {}
    for position, rank in enumerate(receivers.ranks):
        point = Point(position, receivers.extent)
        routes.setdefault(senders.slice({label: point[label] for label in senders.extent}).ranks[0], []).append(rank)
    result = Layout.contiguous(source.size, source.dtype, source.device)
    action = Transfer(source, result, tuple((sender, tuple(ranks)) for sender, ranks in routes.items()))
    return action.encode(), result, tuple(sorted({*senders.ranks, *receivers.ranks}))


def _refuse_grad(operation: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        explanation = "It is not differentiable, so gradients would stop at it. Use `detach()` or torch.no_grad()."
        raise misuse(operation, "REQUIRES_GRAD", explanation)


def _each[T](tree: T, convert: Callable[[Any], Any]) -> T:
    """Plain values pass, such as None for a missing gradient. Other objects might hide tensors, so they are refused."""

    def one(leaf: Any) -> Any:
        if leaf is not None and not isinstance(leaf, torch.Tensor | Sliced | int | float | str):
            raise TypeError(f"This takes tensors in tuples, lists and dicts, not a {type(leaf).__name__}.")
        return convert(leaf) if isinstance(leaf, torch.Tensor | Sliced) else leaf

    converted: T = torch_hooks.tree_map(one, tree)
    return converted
