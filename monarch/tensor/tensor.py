"""The client's handle on a tensor that every rank of a mesh has its own values for."""

import contextlib
import sys
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from monarch.runtime.serialize import HeldElsewhere
from monarch.runtime.shape import Index
from monarch.tensor import collectives, dispatch, endpoints, reading, sites, slots, torch_hooks
from monarch.tensor.mesh import DeviceMesh, Dimensions, as_device_mesh
from monarch.tensor.state import active
from monarch.tensor.storage import Handle, check, misuse, wrap
from monarch.tensor.streams import DEFAULT, Stream, end_borrow

if TYPE_CHECKING:
    from monarch.hosts.proc_mesh import ProcMesh

_NOTHING = contextlib.nullcontext()
_data: Any = torch.Tensor.data


class Tensor(Handle):
    """It has a shape, a dtype and a device, but no values. Operations on it run on the ranks, and do not wait."""

    __slots__ = ()
    __torch_function__ = torch_hooks.NO_TORCH_FUNCTION
    __torch_dispatch__: Any = classmethod(dispatch.dispatch)

    @property
    def mesh(self) -> DeviceMesh:
        return self._held.mesh

    @property
    def stream(self) -> Stream:
        return self._held.stream or DEFAULT

    def reduce(
        self,
        dims: Dimensions,
        reduction: str = "sum",
        scatter: bool = False,
        mesh: None = None,
        out: torch.Tensor | None = None,
    ) -> Tensor:
        """Combine the values of the ranks along these dimensions of the mesh, or along all if none is given.

        `reduction` is sum, avg, product, min, max, band, bor, bxor, or stack, which adds a first axis for the ranks.
        With `scatter`, the first axis has an item for each rank, and each rank gets only its own item's result.
        """
        if out is None:
            return collectives.reduce(self, dims, reduction, scatter, mesh)
        result: Tensor = collectives.reduce_into(self, dims, reduction, scatter, mesh, out)
        return result

    def reduce_(self, dims: Dimensions, reduction: str = "sum", scatter: bool = False, mesh: None = None) -> Self:
        """`reduce`, in place."""
        return collectives.reduce_(self, dims, reduction, scatter, mesh)

    def to_mesh(self, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None) -> Tensor:
        """Copy each rank's values to the rank that has the same coordinates in another slice of the procs."""
        result: Tensor = collectives.transfer(self, self.mesh, as_device_mesh(mesh), stream)
        return result

    def slice_mesh(self, **indices: Index) -> collectives.Sliced:
        """Choose the ranks whose values `to_mesh` then copies."""
        return collectives.Sliced(self, indices)

    def drop(self) -> None:
        """Free this tensor and its views on the ranks now. They can no longer be used."""
        storage = self._held
        if storage.lender:
            end_borrow(storage)
        elif not storage.dropped:
            check("drop", [self], [0], any_stream=True)
            storage.dropped, storage.is_plain = "its drop() was called", False
            self.mesh.engine.outbox.put(self.mesh.team, storage.id)

    # torch makes tensors of its own in these, which must be on this tensor's mesh whichever is active.

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with self._at_home():
            super().backward(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        with _NOTHING if type(index) in (int, slice) else self._at_home():
            return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        with self._at_home():
            super().__setitem__(index, value)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Any:
        with self._at_home():
            return super().new_tensor(*args, **kwargs)

    def _at_home(self) -> contextlib.AbstractContextManager[Any]:
        return _NOTHING if active.mesh is self._held.mesh else self._held.mesh.activate()

    @property
    def data(self) -> torch.Tensor:
        data: torch.Tensor = _data.__get__(self)
        return data

    @data.setter
    def data(self, other: Any) -> None:
        if not isinstance(other, Handle):
            raise misuse("data", "LOCAL_TENSOR", "Use `copy_` to give a distributed tensor local values.")
        if active.recording and not active.recording.has_made(self._held):
            active.recording.refuse("it gives a tensor from outside another storage")
        dispatch.rebind(self, other._held, other._layout)

    def item(self) -> Any:
        return self._value()

    def __bool__(self) -> bool:
        return bool(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __float__(self) -> float:
        return float(self._value())

    def __complex__(self) -> complex:
        return complex(self._value())

    def _value(self) -> Any:
        """Users fetch, and so know that they wait and which rank they read. torch's own code cannot."""
        caller = sys._getframe(2).f_code
        if not (sites.is_torch(caller.co_filename) or self._held.known_value() is not None):
            raise RuntimeError(reading.NO_VALUE)
        if self.numel() != 1:
            raise RuntimeError(f"a Tensor with {self.numel()} elements cannot be converted to Scalar")
        is_redrawing = caller.co_name == torch_hooks.REDRAWING_FUNCTION  # Which does no harm where none is needed.
        return reading.scalar(self, is_any=is_redrawing and self.dtype is torch.bool)

    def _no_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(reading.NO_VALUE)

    tolist = numpy = __array__ = __dlpack__ = share_memory_ = apply_ = map_ = map2_ = _no_value

    def __len__(self) -> int:
        if not self.dim():  # `torch.tensor` asks this of the items of a list.
            raise TypeError("len() of a 0-d tensor. To make one tensor of several distributed ones, use torch.stack.")
        return self.shape[0]

    def __format__(self, specification: str) -> str:
        return self._no_value() if specification else repr(self)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        parts = [f"shape={tuple(self.shape)}", f"dtype={self.dtype}"]
        parts += [f"device={self.device.type!r}"] * (not self.is_cpu) + [f"mesh={self.mesh}"]
        parts += [f"stream={self.stream}"] * (self.stream is not DEFAULT)
        parts += ["requires_grad=True"] * self.requires_grad
        parts += ["dropped"] * bool(self._held.dropped or self.mesh.engine.ended)
        return f"monarch.Tensor({', '.join(parts)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are leaves of the graph support deepcopy. Use `detach()` first.")
        is_parameter = torch_hooks.is_parameter(self)  # torch copies those one by one.
        copy = memo[id(self)] = self.detach().clone() if is_parameter else self._in_copied_storage(memo)
        copy.requires_grad_(self.requires_grad)
        vars(copy).update(deepcopy(vars(self), memo))
        if self.grad is not None and not is_parameter:
            copy.grad = deepcopy(self.grad.detach(), memo)
        return copy

    def _in_copied_storage(self, memo: dict[Any, Any]) -> Any:
        """A storage is copied once, so that views stay tied."""
        held, layout = self._held, self._layout
        if held not in memo:
            is_whole = layout.is_whole and layout.nbytes == held.nbytes
            everything = self.detach() if is_whole else wrap(held, layout.as_bytes(held.nbytes))
            memo[held] = everything.clone(), is_whole
        copied, keeps_whole = memo[held]
        return wrap(copied._held, layout if keeps_whole else layout.as_view())

    def __copy__(self) -> torch.Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if reduced := slots.reduce(slots.TENSOR, self, self.requires_grad if torch_hooks.is_parameter(self) else None):
            return reduced
        raise HeldElsewhere(
            "a distributed tensor cannot be pickled, as its values are on the ranks; fetch it with `monarch.inspect`",
            endpoints.hand_over,
        )


def _keeping_misuse(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """torch's operators turn any TypeError into NotImplemented, with which `a += b` would go on as `a = a + b`."""

    @torch_hooks.hidden_from_dynamo
    def apply(self: Tensor, other: Any) -> Any:
        result = method(self, other)
        if result is NotImplemented:
            active.misuse = ""
            result = method(self, other)
            if active.misuse:
                raise TypeError(active.misuse)
        return result

    return apply


def _define_operators() -> None:
    arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
    names = [f"__{kind}{name}__" for name in (*arithmetic, "lshift", "rshift") for kind in ("", "r", "i")]
    for name in (*names, "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        if hasattr(torch.Tensor, name):
            setattr(Tensor, name, _keeping_misuse(getattr(torch.Tensor, name)))


_define_operators()
Handle.public = Tensor
