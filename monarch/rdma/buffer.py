"""Buffers, and batches of transfers."""

import bisect
from typing import TYPE_CHECKING, NamedTuple, Self

from monarch.rdma import direct
from monarch.rdma.lender import DROP, local_lender
from monarch.rdma.region import Region
from monarch.rdma.transfer import Batch, Remote, Transfer
from monarch.runtime import calls
from monarch.runtime import future as futures
from monarch.runtime.context import current_actor_name
from monarch.runtime.future import Future

if TYPE_CHECKING:
    import torch

BACKEND = "tcp"


class RDMABuffer:
    """A small handle on live memory, which can be sent to any actor. The memory is not copied.

    It is held until `drop`, or until the actor that made the buffer ends.
    """

    backend = BACKEND

    def __init__(self, data: torch.Tensor | memoryview) -> None:
        region = Region(data, "An RDMABuffer's data")
        if data.ndim != 1:
            raise ValueError(f"An RDMABuffer's data must be 1-D, not of shape {data.shape}. Pass tensor.view(-1).")
        if not region.size:
            raise ValueError("An RDMABuffer cannot be made of empty data.")
        lender = local_lender()
        self._remote = Remote(
            lender.port, lender.add(region), region.size, region.device, region.is_writable, direct.pid_space()
        )
        self.owner = current_actor_name()
        self.last_path: str | None = None
        """How the latest transfer through this handle went: "direct", "cuda-ipc" or "transport"."""

    def size(self) -> int:
        """In bytes."""
        return self._remote.size

    def read_into(self, dst: torch.Tensor | memoryview, *, timeout: float = 60) -> Future[None]:
        """Copy the whole buffer to the start of `dst`."""
        return RDMAAction().read_remote(dst, self).submit(timeout=timeout)

    def write_from(self, src: torch.Tensor | memoryview, *, timeout: float = 60) -> Future[None]:
        """Copy all of `src` to the start of the buffer. Leave `src` unchanged until the Future is done."""
        return RDMAAction().write_remote(self, src).submit(timeout=timeout)

    def drop(self) -> Future[None]:
        """Let go of the memory. Done when transfers that have already begun are; later ones fail."""
        return calls.ask("RDMABuffer.drop", self._remote.lender, (DROP, self._remote.key))

    def __repr__(self) -> str:
        return f"RDMABuffer({self.size()} bytes on {self._remote.device}, owner={self.owner!r})"


class _Range(NamedTuple):
    device: str
    start: int
    stop: int

    def overlaps(self, other: _Range) -> bool:
        return self.device == other.device and self.start < other.stop and other.start < self.stop


class RDMAAction:
    """Transfers that are submitted together. None may write local memory that another one uses."""

    def __init__(self) -> None:
        self._transfers: list[Transfer] = []
        self._buffers: list[RDMABuffer] = []
        self._written: list[_Range] = []
        """In order."""
        self._read: list[_Range] = []

    def read_remote(self, dst: torch.Tensor | memoryview, src: RDMABuffer) -> Self:
        local = Region(dst, "The destination")
        if local.size < _checked(src).size():
            raise ValueError(f"The destination has {local.size} bytes, too few for a buffer of {src.size()}.")
        if not local.is_writable:
            raise ValueError("The destination is read-only. Use a memoryview of a bytearray.")
        return self._add(src, Transfer(src._remote, local, is_write=False))

    def write_remote(self, dst: RDMABuffer, src: torch.Tensor | memoryview) -> Self:
        local = Region(src, "The source")
        if local.size > _checked(dst).size():
            raise ValueError(f"The source has {local.size} bytes, too many for a buffer of {dst.size()}.")
        if not dst._remote.is_writable:
            raise ValueError("This RDMABuffer was made of read-only memory.")
        return self._add(dst, Transfer(dst._remote, local, is_write=True))

    def submit(self, *, timeout: float = 60) -> Future[None]:
        """Start the transfers, in the order in which they were added. An action can be submitted again."""
        futures.check_timeout(timeout)
        batch, buffers = Batch(self._transfers.copy(), timeout), self._buffers.copy()

        def run() -> None:
            for buffer, path in zip(buffers, batch.run(), strict=True):
                buffer.last_path = path

        return futures.in_thread(run, "monarch-rdma")

    def _add(self, buffer: RDMABuffer, transfer: Transfer) -> Self:
        start = transfer.local.address()
        used = _Range(transfer.local.device, start, start + transfer.size)
        at = bisect.bisect(self._written, used)
        rivals = self._written[max(0, at - 1) : at + 1] + ([] if transfer.is_write else self._read)
        if any(map(used.overlaps, rivals)):
            raise ValueError(
                "Two transfers of this RDMAAction would race: their local memory overlaps, and one of them writes it. "
                "Submit them one after the other."
            )
        if transfer.is_write:
            self._read.append(used)
        else:
            self._written.insert(at, used)
        self._transfers.append(transfer)
        self._buffers.append(buffer)
        return self


def _checked(buffer: RDMABuffer) -> RDMABuffer:
    if not isinstance(buffer, RDMABuffer):
        raise TypeError(f"Expected an RDMABuffer, not {type(buffer).__name__}. The destination always comes first.")
    return buffer
