"""Pickling tensors so that their data travels out of band, once for each storage.

Views and tied weights stay tied, and only the part of a storage that the message's tensors use is sent.
If they skip most of that part and share no element, they are sent without the gaps.
Nothing here imports torch until a tensor arrives.
"""

import sys
from typing import Any

lazy import torch

from monarch.runtime import gaps, memory
from monarch.runtime.gaps import Dims, Layout

_GAPS_FROM = 64 << 10
_WITHOUT_GAPS = -1
"""In place of a span's start."""


class Span:
    """Bytes `start` to `stop` of a sender's storage. `storage` holds them, and begins at byte `origin`."""

    def __init__(self, storage: torch.UntypedStorage, start: int, stop: int, origin: int = 0) -> None:
        self.storage, self.start, self.stop, self.origin = storage, start, stop, origin

    @classmethod
    def allocate(cls, start: int, size: int) -> Span:
        storage = torch.UntypedStorage(size, device="cpu")
        memory.prefer_huge_pages(storage.data_ptr(), size)
        return cls(storage, start, start + size, origin=start)

    def view(self) -> memoryview:
        if self.storage.device.type != "cpu":
            self.storage, self.origin = self.storage[self.start : self.stop].cpu(), self.start
        return memory.view_at(self.storage.data_ptr() + self.start - self.origin, self.stop - self.start)

    def on(self, device: str) -> torch.UntypedStorage:
        """The storage of a span that has arrived, moved to its device the first time."""
        if device != "cpu" and self.storage.device.type == "cpu":
            self.storage = torch.UntypedStorage(self.storage.nbytes(), device=device).copy_(self.storage)
        return self.storage


class _Use:
    """What one message takes from one storage. `closed_size` is what that would come to without gaps."""

    __slots__ = ("closed_size", "is_whole", "layouts", "span")

    def __init__(self, span: Span) -> None:
        self.span, self.closed_size, self.is_whole = span, 0, False
        self.layouts: list[tuple[int, int, Dims, Dims]] = []


class TensorReducer:
    """Reduces the tensors of one message. With `to_cpu` they arrive on the CPU, wherever they are now."""

    def __init__(self, to_cpu: bool) -> None:
        torch = self._torch = sys.modules["torch"]
        self.kinds = (torch.Tensor, torch.nn.Parameter, torch.UntypedStorage, torch.TypedStorage)
        """Other tensors (subclasses, quantized, conjugated) reduce themselves, down to one of these."""
        self._to_cpu = to_cpu
        self._uses: dict[int, _Use] = {}

    def reduce(self, value: Any) -> Any:
        torch, kind = self._torch, type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if not _is_plain(value):
                return NotImplemented
            return _tensor if kind is torch.Tensor else _parameter, self._describe(value)
        storage, dtype = (value, None) if kind is torch.UntypedStorage else (value._untyped_storage, value.dtype)
        if storage.device.type not in ("cpu", "cuda"):
            return NotImplemented
        use = self._use(storage, 0, storage.nbytes())
        use.is_whole = True
        return _storage, (use.span, self._device(storage), dtype)

    def close_gaps(self) -> None:
        """After the last tensor, since only then is it known how much of each span is used."""
        for use in self._uses.values():
            span = use.span
            if use.is_whole or span.stop - span.start < max(_GAPS_FROM, 2 * use.closed_size + 1):
                continue
            layouts = list(map(Layout._make, use.layouts))
            if gaps.are_apart(layouts, span.view(), span.start):
                closed = Span.allocate(_WITHOUT_GAPS, use.closed_size)
                gaps.close(layouts, span.view(), span.start, closed.view())
                vars(span).update(vars(closed))

    def _describe(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        storage, width = tensor.untyped_storage(), tensor.element_size()
        size, stride = tuple(tensor.shape), tensor.stride()
        start = int(tensor.storage_offset()) * width
        span, closed_start = None, 0
        extent = closed_size = tensor.nbytes
        if extent:
            if not tensor.is_contiguous():
                layout = Layout(start, width, size, stride)
                extent, closed_size = layout.extent(), layout.closed(0).extent()
            if start + extent > storage.nbytes():
                raise ValueError(f"the storage of a tensor of shape {size} has been freed")
            use = self._use(storage, start - start % gaps.ALIGNMENT, start + extent)
            span, closed_start = use.span, use.closed_size
            use.closed_size += gaps.aligned(closed_size)
            use.layouts.append((start, width, size, stride))
        device = "cpu" if tensor.is_cpu else self._device(storage)
        return span, device, tensor.dtype, start, closed_start, size, stride, tensor.requires_grad

    def _use(self, storage: torch.UntypedStorage, start: int, stop: int) -> _Use:
        use = self._uses.get(id(storage))
        if use is None:
            use = self._uses[id(storage)] = _Use(Span(storage, start, stop))
        else:
            use.span.start, use.span.stop = min(use.span.start, start), max(use.span.stop, stop)
        return use

    def _device(self, storage: torch.UntypedStorage) -> str:
        return "cpu" if self._to_cpu else str(storage.device)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return tensor.layout is sys.modules["torch"].strided and (tensor.is_cpu or tensor.is_cuda) and not special


def _tensor(
    span: Span | None,
    device: str,
    dtype: torch.dtype,
    start: int,
    closed_start: int,
    size: Dims,
    stride: Dims,
    requires_grad: bool,
) -> torch.Tensor:
    if span is None:
        return torch.empty_strided(size, stride, dtype=dtype, device=device, requires_grad=requires_grad)
    if span.start == _WITHOUT_GAPS:
        start, _, _, stride = Layout(start, dtype.itemsize, size, stride).closed(span.origin + closed_start)
    tensor = torch.empty(0, dtype=dtype, device=device)
    tensor.set_(span.on(device), (start - span.origin) // dtype.itemsize, size, stride)
    return tensor.requires_grad_() if requires_grad else tensor


def _parameter(*description: Any) -> torch.Tensor:
    tensor = _tensor(*description)
    return torch.nn.Parameter(tensor, tensor.requires_grad)


def _storage(span: Span, device: str, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return span.on(device)
    return torch.TypedStorage(wrap_storage=span.on(device), dtype=dtype, _internal=True)
