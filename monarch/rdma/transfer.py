"""The borrower's side: carrying out transfers, each by the fastest path that is open to it."""

import contextlib
import ctypes
import pickle
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from monarch.rdma import direct
from monarch.rdma.lender import GIVE_BACK, LEND, READ, SHARE, WRITE, local_lender
from monarch.rdma.region import Region
from monarch.runtime import calls, memory
from monarch.runtime.node import local_node
from monarch.runtime.port import Port

DIRECT, CUDA_IPC, TRANSPORT = "direct", "cuda-ipc", "transport"


class Remote(NamedTuple):
    """A buffer, as any process knows it."""

    lender: Port[Any]
    key: int
    size: int
    device: str
    is_writable: bool
    pid_space: str | None


class Transfer(NamedTuple):
    remote: Remote
    local: Region
    is_write: bool

    @property
    def size(self) -> int:
        return self.local.size if self.is_write else self.remote.size


class Batch:
    """Transfers that share a deadline, and one loan from each owner. It blocks."""

    def __init__(self, transfers: Sequence[Transfer], timeout: float) -> None:
        self._transfers, self._timeout = transfers, timeout
        self._deadline = time.monotonic() + timeout

    def run(self) -> list[str]:
        """Returns the path that each transfer took."""
        node, keys = local_node(), dict[Port[Any], list[int]]()
        for transfer in self._transfers:
            keys.setdefault(transfer.remote.lender, []).append(transfer.remote.key)
        loan_id = node.new_id()
        asked = {lender: calls.ask("RDMABuffer", lender, (LEND, loan_id, keys[lender])) for lender in keys}
        try:
            loans = {lender: self._wait(answer) for lender, answer in asked.items()}
            return [self._move(transfer, *loans[transfer.remote.lender]) for transfer in self._transfers]
        finally:
            for lender in keys:
                lender.send((Port(node.address, 0), (GIVE_BACK, loan_id)))

    def _move(self, transfer: Transfer, pid: int, addresses: dict[int, int]) -> str:
        remote, local, is_write = transfer
        is_here = remote.lender.address == local_node().address
        is_near = is_here or (remote.pid_space is not None and remote.pid_space == direct.pid_space())
        if is_near and remote.device == "cpu":
            with contextlib.suppress(PermissionError):
                _copy_with_cpu(transfer, None if is_here else pid, addresses[remote.key])
                return DIRECT
        elif is_near and local.device != "cpu" and (theirs := self._map(remote, is_here)) is not None:
            ours = local.on_gpu()
            assert ours is not None
            target, source = (theirs, ours) if is_write else (ours, theirs)
            target[: transfer.size].copy_(source)
            for tensor in (theirs, ours):
                sys.modules["torch"].cuda.synchronize(tensor.device)
            return DIRECT if is_here else CUDA_IPC
        if is_write:
            self._ask(remote, WRITE, pickle.PickleBuffer(local.read()))
        else:
            local.write(self._ask(remote, READ))
        return TRANSPORT

    def _map(self, remote: Remote, is_here: bool) -> Any:
        """The owner's CUDA tensor. None if this process cannot map it, as when it sees other GPUs."""
        if is_here:
            return local_lender().find(remote.key).on_gpu()
        try:
            rebuild, arguments = self._ask(remote, SHARE)
            return rebuild(*arguments)
        except RuntimeError:
            return None  # If the buffer is gone, the next path says so.

    def _ask(self, remote: Remote, request: str, *arguments: object) -> Any:
        return self._wait(calls.ask("RDMABuffer", remote.lender, (request, remote.key, *arguments)))

    def _wait(self, answer: Any) -> Any:
        try:
            return answer.get(max(0, self._deadline - time.monotonic()))
        except TimeoutError:
            raise TimeoutError(
                f"The owner of an RDMABuffer did not answer within {self._timeout} s. "
                "Its process is stopped, or in native code that holds the GIL."
            ) from None


def _copy_with_cpu(transfer: Transfer, pid: int | None, theirs: int) -> None:
    """Local memory on a GPU goes through a copy on the CPU."""
    _, local, is_write = transfer
    size, staged = transfer.size, None
    if local.device != "cpu":
        staged = Region(local.read() if is_write else memory.allocate(size), "")
    ours = (staged or local).address()
    if not is_write:
        memory.prefer_huge_pages(ours, size)
    if pid is None:
        ctypes.memmove(*((theirs, ours) if is_write else (ours, theirs)), size)
    else:
        direct.copy(pid, theirs, ours, size, is_write)
    if staged and not is_write:
        local.write(staged.read())
