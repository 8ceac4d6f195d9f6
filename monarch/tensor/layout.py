"""How a tensor lies in its storage.

Ranks hold only storages. The client knows the layout of every tensor, so a view costs no message, and a rank
makes the view when an operation needs it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from monarch.tensor import torch_hooks

_GPU = torch.device("cuda", 0)

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Layout] = weakref.WeakValueDictionary()


class Layout:
    """Equal layouts are one object. `is_whole` is for the layout in which the storage was made."""

    dtype: torch.dtype
    device: torch.device
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool
    is_whole: bool
    fields: tuple[Any, ...]
    nbytes: int
    """How much storage it needs."""

    def __new__(cls, *fields: Any) -> Layout:
        self = _interned.get(fields)
        if self is None:
            self = super().__new__(cls)
            self.fields = fields
            self.dtype, self.device, self.size, self.stride, self.offset = fields[:5]
            self.is_conj, self.is_neg, self.is_whole = fields[5:]
            last = self.offset + sum((count - 1) * step for count, step in zip(self.size, self.stride, strict=True))
            self.nbytes = (last + 1) * self.dtype.itemsize if all(self.size) else 0
            self = _interned.setdefault(fields, self)
        return self

    @classmethod
    def fresh(cls, like: torch.Tensor) -> Layout:
        """For a storage of its own. It has the tensor's strides, unless those leave gaps or overlap."""
        if like.layout is not torch.strided or like.is_quantized or like.is_nested:
            raise NotImplementedError("Distributed tensors are dense: they cannot be sparse, quantized or nested.")
        size, stride = tuple(like.shape), like.stride()
        stride = stride if _is_dense(size, stride) else _row_major(size)
        return cls(like.dtype, _place(like.device), size, stride, 0, False, False, True)

    @classmethod
    def contiguous(cls, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Layout:
        return cls(dtype, _place(device), tuple(size), _row_major(size), 0, False, False, True)

    def like(self, view: torch.Tensor) -> Layout:
        """The layout of a view of a tensor that has this one."""
        geometry = (tuple(view.shape), view.stride(), view.storage_offset(), view.is_conj(), view.is_neg())
        fields = (view.dtype, self.device, *geometry)
        return self if fields == self.fields[:-1] else type(self)(*fields, False)

    def as_view(self) -> Layout:
        """For a storage that was made in another layout."""
        return type(self)(*self.fields[:-1], False)

    def as_bytes(self, count: int) -> Layout:
        """Of the first bytes of its storage."""
        return self.contiguous((count,), torch.uint8, self.device).as_view()

    def on(self, whole: torch.Tensor) -> torch.Tensor:
        """The tensor with this layout in the storage of another."""
        if self.is_whole:
            return whole
        if whole.dtype is not self.dtype:
            whole = whole.new_empty(0, dtype=self.dtype).set_(whole.untyped_storage(), 0, (0,), (1,))
        view = whole.as_strided(self.size, self.stride, self.offset)
        if self.is_conj or self.is_neg:
            torch_hooks.set_bits(view, self.is_conj, self.is_neg)
        return view

    def fake(self, nbytes: int, device: str | None = None) -> torch.Tensor:
        """In a fake mode, or on the meta device: a tensor with this layout in a storage of that size."""
        whole = torch.empty(-(-nbytes // self.dtype.itemsize), dtype=self.dtype, device=device or self.device)
        view = whole.as_strided(self.size, self.stride, self.offset).detach()
        torch_hooks.set_bits(view, self.is_conj, self.is_neg)
        return view

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device=device)

    def describes(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype) == (self.size, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields

    def __repr__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.size}"


def with_copied_storage(whole: torch.Tensor) -> torch.Tensor:
    """A clone would lack what the storage has gained from `resize_` or `out=`."""
    return whole.new_empty(0).set_(whole.untyped_storage().clone(), 0, whole.shape, whole.stride())


def _place(device: torch.device) -> torch.device:
    """Each rank has one GPU, whatever number the client gives it."""
    return _GPU if device.type == "cuda" else torch.device(device.type)


def _row_major(size: Sequence[int]) -> tuple[int, ...]:
    stride, step = [], 1
    for count in reversed(size):
        stride.append(step)
        step *= max(count, 1)
    return tuple(reversed(stride))


def _is_dense(size: Sequence[int], stride: Sequence[int]) -> bool:
    expected = 1
    for step, count in sorted(zip(stride, size, strict=True)):
        if count > 1:
            if step != expected:
                return False
            expected *= count
    return True
