"""The client's record of a storage on the ranks, and the rules on who may use it."""

import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from monarch.tensor import torch_hooks
from monarch.tensor.engine import storage_ids
from monarch.tensor.layout import Layout
from monarch.tensor.state import active

if TYPE_CHECKING:
    from monarch.tensor.mesh import DeviceMesh
    from monarch.tensor.streams import Stream

_STRIDED = torch.strided


class Storage:
    """A tensor and its views share one. When the last of them has gone, the ranks free it."""

    is_plain = True
    """None of the attributes below has been set, so an operation need not look at them."""
    dropped: str | None = None
    """Why it can no longer be used."""
    aliases: weakref.WeakSet[Storage] | tuple[()] = ()
    """Those that borrow it. A borrow also ends when nothing refers to it any more."""
    is_read_only = False
    lender: Storage | None = None
    known: torch.Tensor | None = None
    """Its one element, while that depends only on Python numbers, as an optimizer's count of steps does."""

    departures = 0
    """How often a tensor has left it for another storage or layout."""

    def __init__(self, mesh: DeviceMesh, stream: Stream | None, nbytes: int, lender: Storage | None = None):
        self.mesh, self.stream, self.nbytes = mesh, stream, nbytes
        if lender is None:
            self.id: int = next(storage_ids)
            mesh.engine.outbox.free_with(self, mesh.team, self.id)
        else:
            self.id, self.lender = lender.id, lender
        if active.recording:
            active.recording.made(self)

    def known_value(self) -> torch.Tensor | None:
        """A recording must not rely on what a storage from outside holds now."""
        recording = active.recording
        return None if recording and not recording.has_made(self) else self.known


class Handle(torch.Tensor):
    """What the engine's lower layers know of `Tensor`."""

    __slots__ = ("_held", "_layout")

    _held: Storage
    _layout: Layout
    public: ClassVar[type]


def wrap(storage: Storage, layout: Layout) -> Any:
    tensor = torch_hooks.make_wrapper(
        Handle.public, layout.size, layout.stride, layout.offset, None, layout.dtype, _STRIDED, layout.device
    )
    tensor._held, tensor._layout = storage, layout
    if layout.is_conj or layout.is_neg:
        torch_hooks.set_bits(tensor, layout.is_conj, layout.is_neg)
    return tensor


def misuse(operation: str, tag: str, explanation: str) -> TypeError:
    active.misuse = f"Incorrect arguments to monarch operation {operation}: {tag}. {explanation}"
    return TypeError(active.misuse)


def check(operation: str, tensors: Sequence[Any], writes: Collection[int] = (), any_stream: bool = False) -> None:
    """Refuse tensors that one operation cannot use together, or cannot use now."""
    for at, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{operation} takes distributed tensors, not {tensor!r:.100}.")
        if problem := _problem(tensor, tensors[0], at in writes, any_stream):
            tag, explanation = problem
            raise misuse(operation, tag, f"The {tensor.dtype} tensor of shape {tuple(tensor.shape)} {explanation}")
    if active.recording:
        active.recording.use(tensors, writes)


def _problem(tensor: Any, first: Any, is_written: bool, any_stream: bool) -> tuple[str, str] | None:
    if not isinstance(tensor, Handle):
        return "LOCAL_TENSOR", (
            "is local to this process, and others are distributed. Make it within `with mesh.activate():`, which "
            "also covers tensors that torch makes itself, or copy it with `monarch.to_mesh(tensor, mesh)`."
        )
    storage = tensor._held
    if storage.mesh is not first._held.mesh:
        if storage.mesh.engine is not first._held.mesh.engine:
            return "WRONG_MESH", (
                "and another are on procs that were spawned apart, or one is from before a restart or an exit(). "
                "Make both on the same mesh."
            )
        return "WRONG_MESH", f"is on {storage.mesh}, and another is on {first._held.mesh}. Move one with `to_mesh`."
    return storage_problem(storage, is_written, storage.stream if any_stream else active.stream)


def storage_problem(storage: Storage, is_written: bool, stream: Stream | None) -> tuple[str, str] | None:
    if storage.dropped:
        return "DROPPED", f"cannot be used: {storage.dropped}."
    if storage.stream is not stream:
        own, other = (repr(each) if each else "the default stream" for each in (storage.stream, stream))
        return "WRONG_STREAM", f"belongs to {own}, but {other} is active. Use `stream.borrow(tensor)`."
    if not all(alias.is_read_only for alias in storage.aliases):
        return "BORROWED", "is borrowed mutably. Drop the borrow first."
    if is_written and storage.aliases:
        return "BORROWED", "is borrowed, so it cannot be changed (MUTATING_BORROW). Drop the borrow first."
    if is_written and storage.is_read_only:
        return "MUTATING_BORROW", "is a shared borrow, so it cannot be changed. Borrow it with `mutable=True`."
    return None
