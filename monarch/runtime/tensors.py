"""Pickling tensors so that their data travels out of band, once for each storage.

Views and tied weights stay tied, and only the part of a storage that the message's tensors use is sent.
Nothing here imports torch until a tensor arrives.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from monarch.runtime import memory

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 64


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

    def on(self, device: str) -> torch.UntypedStorage:
        """The storage of a span that has arrived, moved to its device the first time."""
        if device != "cpu" and self.storage.device.type == "cpu":
            import torch

            self.storage = torch.UntypedStorage(self.storage.nbytes(), device=device).copy_(self.storage)
        return self.storage


class TensorReducer:
    """Reduces the tensors of one message. With `to_cpu` they arrive on the CPU, wherever they are now."""

    def __init__(self, to_cpu: bool) -> None:
        self._to_cpu = to_cpu
        self._spans: dict[int, Span] = {}

    def reduce(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        kind = type(value)
        if kind is torch.Tensor and _is_plain(value):
            return self._reduce_tensor(value)
        # Other tensors (subclasses, quantized, conjugated) reduce themselves, down to a storage.
        if kind is torch.UntypedStorage and _has_data(value):
            return _storage, (self._span(value, 0, value.nbytes()), self._device(value), None)
        if kind is torch.TypedStorage and _has_data(storage := value._untyped_storage):
            return _storage, (self._span(storage, 0, storage.nbytes()), self._device(storage), value.dtype)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        storage, width = tensor.untyped_storage(), tensor.element_size()
        size, stride = tuple(tensor.shape), tensor.stride()
        start = int(tensor.storage_offset()) * width
        span = None
        if tensor.numel():
            stop = start + width * (1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True)))
            if stop > storage.nbytes():
                raise ValueError(f"the storage of a tensor of shape {size} has been freed")
            span = self._span(storage, start - start % _ALIGNMENT, stop)
        return _tensor, (span, self._device(storage), tensor.dtype, start, size, stride, tensor.requires_grad)

    def _span(self, storage: torch.UntypedStorage, start: int, stop: int) -> Span:
        span = self._spans.get(id(storage))
        if span is None:
            span = self._spans[id(storage)] = Span(storage, start, stop)
        span.start, span.stop = min(span.start, start), max(span.stop, stop)
        return span

    def _device(self, storage: torch.UntypedStorage) -> str:
        return "cpu" if self._to_cpu else str(storage.device)


def _has_data(storage: torch.UntypedStorage) -> bool:
    return storage.device.type in ("cpu", "cuda")


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return tensor.layout is sys.modules["torch"].strided and (tensor.is_cpu or tensor.is_cuda) and not special


def _tensor(
    span: Span | None,
    device: str,
    dtype: torch.dtype,
    start: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    import torch

    if span is None:
        return torch.empty_strided(size, stride, dtype=dtype, device=device, requires_grad=requires_grad)
    tensor = torch.empty(0, dtype=dtype, device=device)
    tensor.set_(span.on(device), (start - span.origin) // dtype.itemsize, size, stride)
    return tensor.requires_grad_() if requires_grad else tensor


def _storage(span: Span, device: str, dtype: torch.dtype | None) -> Any:
    import torch

    if dtype is None:
        return span.on(device)
    return torch.TypedStorage(wrap_storage=span.on(device), dtype=dtype, _internal=True)
