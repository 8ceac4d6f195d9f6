"""A stretch of this process's live memory, on the CPU or a GPU."""

import ctypes
import sys
from typing import Any

import numpy as np
lazy import torch

from monarch.runtime import memory


class Region:
    """It keeps the memory alive, and sees every change that is made to it in place."""

    def __init__(self, data: torch.Tensor | memoryview, role: str) -> None:
        self.tensor: torch.Tensor | None = None
        if isinstance(data, memoryview):
            if not data.c_contiguous:
                raise ValueError(f"{role} must be contiguous, but this memoryview has the strides {data.strides}.")
            self._array = np.frombuffer(data, np.uint8)
            self.size, self.is_writable = data.nbytes, not data.readonly
        elif isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ())):
            self.tensor = _bytes_of(data, role)
            self.size, self.is_writable = self.tensor.numel(), True
        else:
            raise TypeError(f"{role} must be a tensor or a memoryview, not {type(data).__name__}. Try memoryview(it).")

    @property
    def device(self) -> str:
        return "cpu" if self.tensor is None else str(self.tensor.device)

    def address(self) -> int:
        """Where it is now: resizing a tensor's storage moves it."""
        if self.tensor is None:
            return int(self._array.ctypes.data)
        if self.tensor.untyped_storage().nbytes() < self.tensor.storage_offset() + self.size:
            raise RuntimeError("The tensor's storage has been freed or shrunk.")
        return self.tensor.data_ptr()

    def on_gpu(self) -> torch.Tensor | None:
        """The bytes, once the GPU has done all that was asked of it so far. None if they are on the CPU."""
        if self.tensor is None or not self.tensor.is_cuda:
            return None
        self.address()
        torch.cuda.synchronize(self.tensor.device)
        return self.tensor

    def read(self) -> memoryview:
        """The bytes on the CPU, where they are not copied. The view is good for as long as the region."""
        if (tensor := self.on_gpu()) is not None:
            return memoryview(tensor.cpu().numpy())
        return memory.view_at(self.address(), self.size)

    def write(self, data: memoryview) -> None:
        """Fill the start of the region."""
        source = np.frombuffer(data, np.uint8)
        if (tensor := self.on_gpu()) is not None:
            tensor[: len(source)].copy_(torch.from_numpy(source))
        else:
            ctypes.memmove(self.address(), source.ctypes.data, len(source))


def _bytes_of(tensor: Any, role: str) -> torch.Tensor:
    if tensor.layout is not torch.strided or tensor.is_quantized or not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{role} must be a dense tensor on the CPU or a CUDA device.")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ValueError(
            f"{role} must hold its own data, which a {type(tensor).__name__} may not. Pass a plain tensor."
        )
    if not tensor.is_contiguous():
        raise ValueError(f"{role} must be contiguous, but this tensor has the strides {tensor.stride()}.")
    flat: torch.Tensor = tensor.detach().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)
