"""Pickling tensors so that their data travels out of band, once for each storage.

Views and tied weights stay tied, and only the part of a storage that the message's tensors use is sent.
A tensor that has its storage to itself, and skips most of that part, is sent without the gaps.
Nothing here imports torch until a tensor arrives.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from monarch.runtime import memory

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 64
_GAPS_FROM = 64 << 10
_WITHOUT_GAPS = -1
"""In place of a span's start."""

_Layout = tuple[int, ...]


class Span:
    """Bytes `start` to `stop` of a sender's storage. `storage` holds them, and begins at byte `origin`."""

    def __init__(self, storage: torch.UntypedStorage, start: int, stop: int, origin: int = 0) -> None:
        self.storage, self.start, self.stop, self.origin = storage, start, stop, origin

    @classmethod
    def allocate(cls, start: int, size: int) -> Span:
        import torch

        storage = torch.UntypedStorage(size, device="cpu")
        memory.prefer_huge_pages(storage.data_ptr(), size)
        return cls(storage, start, start + size, origin=start)

    def view(self) -> memoryview:
        if self.storage.device.type != "cpu":
            self.storage, self.origin = self.storage[self.start : self.stop].cpu(), self.start
        return memory.view_at(self.storage.data_ptr() + self.start - self.origin, self.stop - self.start)

    def close_gaps(self, start: int, width: int, size: _Layout, stride: _Layout) -> None:
        """Hold a copy of one tensor's elements instead. A torch operation here could be taken by an active mesh."""
        import numpy

        axes, element = _moving_axes(size, stride)[::-1], numpy.dtype(f"u{width}" if width <= 8 else f"V{width}")
        shape, steps = [size[axis] for axis in axes], [stride[axis] * width for axis in axes]
        spread = numpy.ndarray(shape, element, self.view(), start - self.start, steps)
        closed = Span.allocate(_WITHOUT_GAPS, spread.nbytes)
        numpy.copyto(numpy.ndarray(shape, element, closed.view()), spread)
        vars(self).update(vars(closed))

    def on(self, device: str) -> torch.UntypedStorage:
        """The storage of a span that has arrived, moved to its device the first time."""
        if device != "cpu" and self.storage.device.type == "cpu":
            import torch

            self.storage = torch.UntypedStorage(self.storage.nbytes(), device=device).copy_(self.storage)
        return self.storage


class TensorReducer:
    """Reduces the tensors of one message. With `to_cpu` they arrive on the CPU, wherever they are now."""

    def __init__(self, to_cpu: bool) -> None:
        torch = self._torch = sys.modules["torch"]
        self.kinds = (torch.Tensor, torch.nn.Parameter, torch.UntypedStorage, torch.TypedStorage)
        """Other tensors (subclasses, quantized, conjugated) reduce themselves, down to one of these."""
        self._to_cpu = to_cpu
        self._spans: dict[int, Span] = {}
        self._with_gaps: dict[Span, tuple[int, int, _Layout, _Layout]] = {}

    def reduce(self, value: Any) -> Any:
        torch, kind = self._torch, type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if not _is_plain(value):
                return NotImplemented
            return _tensor if kind is torch.Tensor else _parameter, self._describe(value)
        storage, dtype = (value, None) if kind is torch.UntypedStorage else (value._untyped_storage, value.dtype)
        if storage.device.type not in ("cpu", "cuda"):
            return NotImplemented
        return _storage, (self._span(storage, 0, storage.nbytes()), self._device(storage), dtype)

    def close_gaps(self) -> None:
        """After the last tensor, since only then is it known which ones share their storage."""
        for span, layout in self._with_gaps.items():
            span.close_gaps(*layout)

    def _describe(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        storage, width = tensor.untyped_storage(), tensor.element_size()
        size, stride = tuple(tensor.shape), tensor.stride()
        start = int(tensor.storage_offset()) * width
        span = None
        if extent := tensor.nbytes:
            if not tensor.is_contiguous():
                extent = width * (1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True)))
            if start + extent > storage.nbytes():
                raise ValueError(f"the storage of a tensor of shape {size} has been freed")
            is_first = id(storage) not in self._spans
            span = self._span(storage, start - start % _ALIGNMENT, start + extent)
            if is_first and extent >= _GAPS_FROM and _is_mostly_gaps(size, stride):
                self._with_gaps[span] = start, width, size, stride
        device = "cpu" if tensor.is_cpu else self._device(storage)
        return span, device, tensor.dtype, start, size, stride, tensor.requires_grad

    def _span(self, storage: torch.UntypedStorage, start: int, stop: int) -> Span:
        span = self._spans.get(id(storage))
        if span is None:
            span = self._spans[id(storage)] = Span(storage, start, stop)
        else:
            span.start, span.stop = min(span.start, start), max(span.stop, stop)
            self._with_gaps.pop(span, None)
        return span

    def _device(self, storage: torch.UntypedStorage) -> str:
        return "cpu" if self._to_cpu else str(storage.device)


def _moving_axes(size: _Layout, stride: _Layout) -> list[int]:
    """Those along which the address changes, from the shortest step to the longest."""
    return sorted((axis for axis in range(len(size)) if size[axis] > 1 and stride[axis]), key=stride.__getitem__)


def _is_mostly_gaps(size: _Layout, stride: _Layout) -> bool:
    """Not if elements may overlap, since they would then come apart."""
    extent = elements = 1
    for axis in _moving_axes(size, stride):
        if stride[axis] < extent:
            return False
        extent, elements = extent + (size[axis] - 1) * stride[axis], elements * size[axis]
    return extent > 2 * elements


def _stride_without_gaps(size: _Layout, stride: _Layout) -> _Layout:
    """The axes keep their order in memory, and expanded ones stay so."""
    closed, step = [min(each, 1) for each in stride], 1
    for axis in _moving_axes(size, stride):
        closed[axis], step = step, step * size[axis]
    return tuple(closed)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return tensor.layout is sys.modules["torch"].strided and (tensor.is_cpu or tensor.is_cuda) and not special


def _tensor(
    span: Span | None,
    device: str,
    dtype: torch.dtype,
    start: int,
    size: _Layout,
    stride: _Layout,
    requires_grad: bool,
) -> torch.Tensor:
    import torch

    if span is None:
        return torch.empty_strided(size, stride, dtype=dtype, device=device, requires_grad=requires_grad)
    if span.start == _WITHOUT_GAPS:
        start, stride = span.origin, _stride_without_gaps(size, stride)
    tensor = torch.empty(0, dtype=dtype, device=device)
    tensor.set_(span.on(device), (start - span.origin) // dtype.itemsize, size, stride)
    return tensor.requires_grad_() if requires_grad else tensor


def _parameter(*description: Any) -> torch.Tensor:
    import torch

    tensor = _tensor(*description)
    return torch.nn.Parameter(tensor, tensor.requires_grad)


def _storage(span: Span, device: str, dtype: torch.dtype | None) -> Any:
    import torch

    if dtype is None:
        return span.on(device)
    return torch.TypedStorage(wrap_storage=span.on(device), dtype=dtype, _internal=True)
